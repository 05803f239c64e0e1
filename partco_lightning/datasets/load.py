"""From a dataset's name to its checked table."""

from pathlib import Path
from typing import Literal

import platformdirs

from partco_lightning.datasets import benchmarks
from partco_lightning.datasets.demo import read_demo
from partco_lightning.datasets.folder import read_folder
from partco_lightning.datasets.scan import scan
from partco_lightning.datasets.table import Table
from partco_lightning.errors import PartCoError, warn
from partco_lightning.files import fingerprint
from partco_lightning.runtime import say

DATASETS = (*benchmarks.BENCHMARKS, "demo", "folder")

Split = Literal["train", "test", "predict"]
"""`predict` is the training split of a benchmark, and all of a folder with no image labelled."""


def load_table(
    dataset: str, split: Split, root: Path | None, labels: Path | None, download: bool, cache: Path
) -> Table:
    """A folder's unreadable images are skipped. A benchmark's stop the run: its split is fixed."""
    memo = cache / "images" / f"{fingerprint(dataset, str(root), split == 'test')}.json"
    if dataset == "folder":
        table = _folder(split, root, labels, memo)
    elif labels is not None:
        raise PartCoError(f"{dataset} has fixed labels. A labels file is for the dataset 'folder'.")
    elif dataset == "demo":
        table, _ = scan(read_demo(split != "test"), memo)
    else:
        if root is None:
            root, download = platformdirs.user_data_path("partco") / dataset, True
        if download:
            benchmarks.download(dataset, root)
        table, faults = scan(benchmarks.read_benchmark(dataset, root, split != "test"), memo)
        if faults:
            path, reason = next(iter(faults.items()))
            raise PartCoError(
                f"{len(faults)} of the images of {dataset} cannot be read, such as {root / path}: "
                f"{reason}. Restore them from the dataset's archive."
            )
    unlabelled = len(table.unlabelled)
    say(
        f"Found {len(table) - unlabelled:,} labelled images of {len(table.known):,} known classes, "
        f"and {unlabelled:,} unlabelled images."
    )
    return table


def _folder(split: Split, root: Path | None, labels: Path | None, memo: Path) -> Table:
    if root is None:
        raise PartCoError("No data were given. Use --config with a dataset, or --data.root FOLDER.")
    if split == "test":
        raise PartCoError("A folder has no test split. Sort other photographs with partco predict.")
    if memo.resolve().is_relative_to(root.resolve()):
        hidden = memo.resolve().relative_to(root.resolve()).parts[0].startswith(".")
        if not hidden:
            raise PartCoError(f"The cache would lie inside {root}. Choose another cache folder.")
    table, faults = scan(read_folder(root, labels, sort_all=split == "predict"), memo)
    table = table.without(faults)
    if table.skipped:
        path, reason = next(iter((faults or table.skipped).items()))
        if not len(table):
            raise PartCoError(f"No image in {root} can be read, such as {path}: {reason}.")
        warn(f"Skipped {len(table.skipped)} files, such as {path}: {reason}.")
    if not len(table.unlabelled):
        raise PartCoError(
            f"Every image in {root} is labelled, so there is nothing to sort. Put the images to "
            "sort in a sub-folder called unlabelled, or leave their label empty in the labels file."
        )
    return table
