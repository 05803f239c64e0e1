"""What a review reads of a run. The first opening prepares it, so that later ones need no torch."""

import io
import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from partco_lightning.errors import PartCoError, say
from partco_lightning.files import fingerprint, write_whole
from partco_lightning.results.decisions import REVIEW_FOLDER, RunPredictions
from partco_lightning.results.record import RECORD_FILE, Record
from partco_lightning.results.suggestions import Suggestions

_PREPARED_FORMAT = 3
_NOVEL_SHOWN = 20
_SOURCES = (
    "metrics.json",
    "config.yaml",
    "predictions.csv",
    "labelled.csv",
    "embeddings.npy",
    RECORD_FILE,
)


class Collection:
    """A run's images, in the order of its `Results`.

    Attributes:
        predictions: What the run found.
        points: Unit features, (images, dim).
        dataset: Such as `folder` or `cub`.
        root: The folder from which the paths start.
        given_root: What the user said of that, if anything.
        novel: The rows that fit no class, or else the worst fitting, in that order.
        suggestions: What names are suggested from, if the run had a list.
        cache: A folder for what can be computed again.
    """

    def __init__(self, run: str | Path, root: str | Path | None = None) -> None:
        self.folder = Path(run).expanduser().absolute()
        self.given_root = None if root is None else Path(root).expanduser().absolute()
        if not (self.folder / "metrics.json").is_file():
            raise PartCoError(
                f"{run} has no metrics.json, so it is no finished run. Give the folder that "
                "`partco discover`, `fit` or `predict` wrote."
            )
        if self.given_root is not None and not self.given_root.exists():
            raise PartCoError(f"There is no {root}. Give --root the folder that holds the images.")
        self.cache = self.folder / REVIEW_FOLDER / "cache"
        self._prepared = self._folder_for_present_results()
        facts, self.points = self._read_prepared() or self._prepare()
        self.predictions = RunPredictions(**facts["answer"])
        self.dataset: str = facts["dataset"]
        self.novel: list[int] = facts["novel"]
        found = Suggestions.read(self.folder)
        self.suggestions = found if found and len(found.images) == len(self.points) else None
        place = self.given_root or Path(facts["root"])
        self.root = place.parent if place.is_file() else place

    def __len__(self) -> int:
        return len(self.points)

    def is_trained(self) -> bool:
        """Whether the features have learnt the run's labels."""
        metrics = json.loads((self.folder / "metrics.json").read_bytes())
        if "is_trained" in metrics:
            return metrics["is_trained"]
        # The first two releases did not store it.
        return bool(metrics.get("history")) and metrics.get("training") in (None, "helped")

    def places(self) -> np.ndarray:
        """Each image's place on the map, in the unit square, (images, 2)."""
        return self.remembered("places", self._lay_out)

    def bursts(self) -> np.ndarray:
        """A number for each image, which its copies and near copies share."""
        return self.remembered("bursts", self._read_bursts)

    def given_labels(self, rows: np.ndarray) -> list[str]:
        """What a folder or the labels file calls each image, as far as the run has recorded it."""
        paths, keys = self.predictions.paths, self.predictions.keys
        record = Record.read(self.folder) or Record()
        images = record.of([(paths[row], keys[row]) for row in rows.tolist()])
        return [image.given if image else "" for image in images]

    def remembered(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        with suppress(OSError, ValueError, EOFError):
            return np.load(self._prepared / f"{name}.npy")
        array = compute()
        self.remember(name, array)
        return array

    def remember(self, name: str, array: np.ndarray) -> None:
        content = io.BytesIO()
        np.save(content, array)
        with suppress(PartCoError):  # the run may be read-only
            write_whole(self._prepared / f"{name}.npy", content.getbuffer())

    def _folder_for_present_results(self) -> Path:
        files = [self.folder / name for name in _SOURCES]
        states = [file.stat() for file in files if file.exists()]
        stamps = [(state.st_size, state.st_mtime_ns) for state in states]
        return self.cache / f"prepared-{fingerprint(_PREPARED_FORMAT, stamps)}"

    def _read_prepared(self) -> tuple[dict[str, Any], np.ndarray] | None:
        try:
            facts = json.loads((self._prepared / "facts.json").read_bytes())
            return facts, np.asarray(np.load(self._prepared / "points.npy", mmap_mode="r"))
        except (OSError, ValueError, EOFError):
            return None

    def _prepare(self) -> tuple[dict[str, Any], np.ndarray]:
        from partco_lightning.results.results import Results

        say("Preparing the run for review. This is done once.")
        results = Results(self.folder, self.given_root)
        try:
            predictions = RunPredictions.of(results)
            points = results.embeddings.astype(np.float32, copy=False)
        except PartCoError as error:
            raise PartCoError(str(error).replace("Results(run, root=...)", "--root DIR")) from error
        facts = {
            "answer": vars(predictions),
            "novel": _most_novel(results.novelty, results.bursts),
            "dataset": results._data["dataset"],
            "root": str(Results(self.folder).root),
        }
        for outdated in self.cache.glob("prepared-*"):
            shutil.rmtree(outdated, ignore_errors=True)
        self._prepared = self._folder_for_present_results()  # `Results` may have added a file
        self.remember("points", points)
        self.remember("bursts", results.bursts)
        with suppress(PartCoError):
            write_whole(self._prepared / "facts.json", json.dumps(facts))
        return facts, points

    def _read_bursts(self) -> np.ndarray:
        from partco_lightning.results.results import Results

        return Results(self.folder, self.given_root).bursts

    def _lay_out(self) -> np.ndarray:
        import torch

        from partco_lightning.results.report import flatten

        return flatten(torch.tensor(self.points)).numpy()


def _most_novel(novelty: np.ndarray, bursts: np.ndarray) -> list[int]:
    """One frame of each burst comes before any second one."""
    from partco_lightning.clustering.novelty import UNPLACED

    rows = np.flatnonzero(novelty > 0)
    rows = rows[np.argsort(-novelty[rows], kind="stable")]
    first = rows[np.sort(np.unique(bursts[rows], return_index=True)[1])]
    shown = first[: max(_NOVEL_SHOWN, int((novelty[first] >= UNPLACED).sum()))]
    return list(dict.fromkeys([*shown.tolist(), *rows[novelty[rows] >= UNPLACED].tolist()]))
