"""A run's classes for other programs: a table, folders of images, and keywords in sidecars."""

import re
import shutil
import unicodedata
from contextlib import suppress
from datetime import timedelta
from itertools import compress
from pathlib import Path, PurePosixPath

import numpy as np

from partco_lightning.datasets.events import EPOCH, capture_time, events_of
from partco_lightning.datasets.images import is_replaced
from partco_lightning.datasets.labels_csv import to_csv
from partco_lightning.errors import PartCoError, say, warn
from partco_lightning.files import write_whole
from partco_lightning.photos import xmp
from partco_lightning.results.decisions import Status
from partco_lightning.results.folder import keep_outside, make_folder
from partco_lightning.results.handover import present_decisions
from partco_lightning.results.results import Results
from partco_lightning.runtime import progress

_SOURCES = {Status.UNDECIDED: "model", Status.ACCEPTED: "person", Status.ASIDE: "set aside"}
_LONGEST_NAME = 180  # bytes, which leaves room for a number and two suffixes
_UNFIT_FOR_A_NAME = re.compile(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]|^[. ]|[. ]$')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def export_classes(
    run: str | Path, out: str | Path, *, copy: bool = False, root: str | Path | None = None
) -> Path:
    """Write `classes.csv`, and below `classes/` a folder for each class. Returns `out`.

    The decisions of a review count. An image that was set aside is in the table alone.

    Args:
        run: A run's folder.
        out: A folder that is new or empty.
        copy: Copy the images, instead of linking to them.
        root: Where the images are now, if they have moved.
    """
    results, folder = Results(run, root), Path(out).expanduser()
    if not results._is_listed_in_a_sheet:
        keep_outside(results.root, folder, None)
    if folder.is_dir() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise PartCoError(f"{folder} is not empty. Choose another folder with --out.")
    labelling = present_decisions(results).labelling
    make_folder(folder)
    names = labelling.image_names()
    places = _places(results.paths, names)
    sources = [_SOURCES[Status(status)] for status in labelling.status.tolist()]
    missing, replaced = [], []
    placing = _Placing(copy)
    try:
        for row in progress(labelling.in_play().tolist(), "Exporting"):
            original = results.root / results.paths[row]
            if not original.is_file():
                missing.append(results.paths[row])
                places[row] = ""
            elif is_replaced(original, results.keys[row]):
                replaced.append(results.paths[row])
                places[row], names[row], sources[row] = "", "", "replaced"
            else:
                placing.place(original, folder / places[row], names[row])
    except BaseException:
        shutil.rmtree(folder / "classes", ignore_errors=True)  # or it would block another try
        raise
    of_model = zip(sources, labelling.confidence.tolist(), strict=True)
    confidence = [{"model": own, "person": 1.0}.get(source, "") for source, own in of_model]
    header = ("path", "class", "source", "confidence", "file", "event", "time", "folder")
    columns = (results.paths, names, sources, confidence, places, *_events(results, sources))
    write_whole(folder / "classes.csv", to_csv(header, zip(*columns, strict=True)))
    if missing:
        warn(
            f"{len(missing):,} images are not in {results.root}, such as {missing[0]}, so only "
            "classes.csv has them. If they have moved, give their folder with --root."
        )
    if replaced:
        warn(
            f"{len(replaced):,} files have changed since they were sorted, such as {replaced[0]}, "
            "so they have no class. Run partco discover again to sort them."
        )
    images, classes = sum(map(bool, places)), len(set(compress(names, places)))
    say(f"Exported {images:,} images of {classes:,} classes to {folder}.")
    return folder


def _events(results: Results, sources: list[str]) -> tuple[list[int], list[str], list[str]]:
    """Each image's event, counted from 1, its capture time or nothing, and its folder."""
    paths = progress(list(zip(results.paths, sources, strict=True)), "Capture times")
    times = np.array(
        [np.nan if x == "replaced" else capture_time(results.root / path) for path, x in paths]
    )
    texts = ["" if np.isnan(time) else str(EPOCH + timedelta(seconds=time)) for time in times]
    folders = [path.rpartition("/")[0] for path in results.paths]
    return (events_of(results.paths, times) + 1).tolist(), texts, folders


class _Names:
    """Gives out file names that no file system takes for one another."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._last_number: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        stem = unicodedata.normalize("NFC", wanted).encode(errors="replace")[:_LONGEST_NAME]
        safe = _UNFIT_FOR_A_NAME.sub("_", stem.decode(errors="ignore")) or "_"
        safe = f"_{safe}" if _WINDOWS_DEVICE.fullmatch(safe) else safe
        name = safe
        while name.casefold() in self._taken:
            number = self._last_number[safe] = self._last_number.get(safe, 1) + 1
            name = f"{safe}-{number}"
        self._taken.add(name.casefold())
        return name


def _places(paths: list[str], names: list[str]) -> list[str]:
    """Where each image goes. Stems differ too, since Lightroom names a sidecar by the stem."""
    folders = _Names()
    homes = {name: (folders.claim(name), _Names()) for name in sorted(set(names) - {""})}
    places = []
    for path, name in zip(map(PurePosixPath, paths), names, strict=True):
        if not name:
            places.append("")
            continue
        home, stems = homes[name]
        stem = stems.claim(path.stem.replace(".", "_"))
        places.append(f"classes/{home}/{stem}{path.suffix}")
    return places


class _Placing:
    """Links, and copies where the system allows no links, as Windows does for most accounts."""

    def __init__(self, copy: bool) -> None:
        self._copies = copy

    def place(self, original: Path, target: Path, name: str) -> None:
        sidecar = xmp.sidecar(name)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            if self._copies or not self._link(original, target):
                _copy_with_keyword(original, target, name)
            target.with_name(f"{target.name}.xmp").write_bytes(sidecar)  # digiKam's name
            target.with_suffix(".xmp").write_bytes(sidecar)  # Lightroom's
        except OSError as error:
            raise PartCoError(
                f"Cannot write {target}: {error.strerror}. Free some space, or choose another "
                "folder with --out."
            ) from error

    def _link(self, original: Path, target: Path) -> bool:
        try:
            target.symlink_to(original.absolute())
        except OSError as error:
            say(f"Copying the images, since no link can be made there: {error.strerror}.")
            self._copies = True
        return not self._copies


def _copy_with_keyword(original: Path, target: Path, name: str) -> None:
    target.write_bytes(xmp.jpeg_with_keyword(original.read_bytes(), name))
    with suppress(OSError):  # not every drive keeps times and permissions
        shutil.copystat(original, target)
