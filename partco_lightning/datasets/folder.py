"""A folder of photographs: each sub-folder is a known class, and the rest is to be sorted."""

import os
import posixpath
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from partco_lightning.datasets.labels_csv import plain_name, read_labels
from partco_lightning.datasets.table import Table
from partco_lightning.errors import PartCoError

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp", ".heic", ".heif")
MAX_IMAGES = 2_000_000
_UNLABELLED = ("unlabelled", "unlabeled")
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")


def read_folder(root: Path, labels_file: Path | None = None, sort_all: bool = False) -> Table:
    """List `root`. Rows of `labels_file` override the folders; `sort_all` ignores both."""
    paths, skipped = list_images(root)
    names = ["" if sort_all else class_of(path) for path in paths]
    if labels_file is not None and not sort_all:
        for row, name in _listed(labels_file, root, paths).items():
            names[row] = name
    known = sorted(set(names) - {""})
    number = {name: label for label, name in enumerate(known)}
    labels = np.array([number.get(name, -1) for name in names], dtype=np.int64)
    images = [root / path for path in paths]
    return Table(images, paths, labels, np.full_like(labels, -1), known, skipped=skipped)


def list_images(root: Path) -> tuple[list[str], dict[str, str]]:
    """The sorted paths of the images below `root`, and why each other file is skipped."""
    if not root.is_dir():
        raise PartCoError(f"{root} is not a folder. Give the folder that holds the photographs.")
    paths = []
    skipped: dict[str, str] = {}
    for path in _walk(root, skipped):
        if path.lower().endswith(SUFFIXES):
            paths.append(path)
        else:
            skipped[path] = "not a supported kind of image"
        if len(paths) > MAX_IMAGES:
            raise PartCoError(f"{root} holds over {MAX_IMAGES:,} images. Choose a smaller folder.")
    if not paths:
        raise PartCoError(f"{root} holds no images. They must end in {', '.join(SUFFIXES)}.")
    return sorted(paths), skipped


def class_of(path: str) -> str:
    top, slash, _ = path.partition("/")
    return plain_name(top) if slash and top.lower() not in _UNLABELLED else ""


def _walk(root: Path, skipped: dict[str, str]) -> Iterator[str]:
    """Visible files, relative to `root`. Links to folders are followed, each folder once."""

    def visible(names: list[str]) -> list[str]:
        return sorted(n for n in names if not n.startswith(".") and n.lower() not in _CLUTTER)

    def refused(error: OSError) -> None:
        skipped[Path(error.filename).relative_to(root).as_posix()] = str(error.strerror)

    seen = set()
    for folder, below, files in os.walk(root, onerror=refused, followlinks=True):
        real = os.path.realpath(folder)
        below[:] = [] if real in seen else visible(below)
        if real not in seen:
            yield from ((Path(folder).relative_to(root) / f).as_posix() for f in visible(files))
        seen.add(real)


def _composed(text: str) -> str:
    """macOS spells accented file names with other code points than a keyboard does."""
    return unicodedata.normalize("NFC", text)


def _listed(file: Path, root: Path, paths: list[str]) -> dict[int, str]:
    """The label that `file` gives to each row of `paths` that it mentions."""
    row_of = {_composed(path): row for row, path in enumerate(paths)}
    prefixes = ("", f"{root.as_posix()}/", f"{root.resolve().as_posix()}/", f"{root.name}/")
    given: dict[int, tuple[int, str]] = {}
    for number, written, label in read_labels(file):
        path = _composed(posixpath.normpath(written.replace("\\", "/")))
        label = plain_name(label)
        spellings = [_composed(written), *(path.removeprefix(_composed(p)) for p in prefixes)]
        row = next((row_of[spelling] for spelling in spellings if spelling in row_of), None)
        if row is None:
            raise PartCoError(
                f"Row {number} of {file} names {written!r}, which is no image in {root}. Write "
                f"the path from that folder, like {paths[0]!r}, or delete the row."
            )
        earlier, other = given.setdefault(row, (number, label))
        if other != label:
            raise PartCoError(
                f"Row {number} of {file} labels {written!r} as {label!r}, but row {earlier} "
                f"labels it as {other!r}. Keep one of them."
            )
    return {row: label for row, (_, label) in given.items()}
