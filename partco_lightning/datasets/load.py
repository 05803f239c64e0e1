"""From a dataset's name to its checked table."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import platformdirs

from partco_lightning.datasets import benchmarks
from partco_lightning.datasets.demo import GENERATED, read_demo
from partco_lightning.datasets.folder import (
    USUAL_FOLDERS,
    FolderRule,
    read_folder,
    with_labels_of_copies,
    without_conflicts,
)
from partco_lightning.datasets.labels_csv import SHEET_SUFFIXES
from partco_lightning.datasets.own import read_own
from partco_lightning.datasets.protocols import Protocol
from partco_lightning.datasets.scan import scan
from partco_lightning.datasets.split import SplitRule, long_tailed
from partco_lightning.datasets.table import Split as Split
from partco_lightning.datasets.table import Table
from partco_lightning.errors import PartCoError, SettingError, say, warn
from partco_lightning.files import fingerprint

DATASETS = (*benchmarks.BENCHMARKS, *GENERATED, "folder", "table")

_COMMUNITY_RULE, _GCD = SplitRule(), Protocol()
_CLASSES_SHOWN = 100


def load_table(
    dataset: str,
    split: Split,
    root: Path | None,
    labels: Path | None,
    download: bool,
    cache: Path,
    rule: SplitRule = _COMMUNITY_RULE,
    folders: FolderRule = USUAL_FOLDERS,
    protocol: Protocol = _GCD,
) -> Table:
    """A folder's unreadable images are skipped. Any others stop the run: the split needs them."""
    memo = _memo(cache, dataset, root, split)
    if dataset != "folder" and folders != USUAL_FOLDERS:
        raise PartCoError("class_depth and label_column are for the dataset 'folder' alone.")
    if dataset in ("folder", "table"):
        table = _of_the_user(dataset, split, root, labels, rule, folders, memo)
    elif labels is not None:
        raise PartCoError(f"{dataset} has fixed labels. A labels file is for the dataset 'folder'.")
    elif dataset in GENERATED:
        table, _ = scan(read_demo(split != "test", dataset == "habitats"), memo)
        table = _split_again(table, split, rule)
    else:
        table = _split_again(_benchmark(dataset, split, root, download, memo), split, rule)
    if rule.imbalance is not None and len(table.labelled):  # a test split stays whole
        table = _with_tail(table, rule.imbalance, rule.split_seed)
    table = protocol.applied(table, split)
    unlabelled = len(table.unlabelled)
    if not unlabelled:
        raise PartCoError(
            f"Every training image of {root or dataset} is labelled, so there is nothing to sort. "
            "Label fewer images or fewer classes."
        )
    labelled = f"{len(table) - unlabelled:,} labelled images of {len(table.known):,} known classes"
    if split == "predict":
        say(f"Found {len(table):,} images.")
    else:
        say(f"Found {labelled}, and {unlabelled:,} unlabelled images.")
    if dataset == "folder" and table.known:
        more = ", and more" * (len(table.known) > _CLASSES_SHOWN)
        say(f"The known classes are {', '.join(table.known[:_CLASSES_SHOWN])}{more}.")
    return table


def places_in(root: Path, cache: Path) -> list[tuple[str, str]]:
    """The path and the content's key of each image of a folder that can be read."""
    memo = _memo(cache, "folder", root, "train")
    _keep_cache_outside(root, memo)
    table, faults = scan(read_folder(root, sort_all=True), memo)
    places = [place for place in zip(table.paths, table.keys, strict=True) if place[1]]
    if not places:
        path, reason = next(iter(faults.items()))
        raise PartCoError(f"No image in {root} can be read, such as {path}: {reason}.")
    return places


def _memo(cache: Path, dataset: str, root: Path | None, split: Split) -> Path:
    return cache / "images" / f"{fingerprint(dataset, str(root), split == 'test')}.json"


def _keep_cache_outside(root: Path, memo: Path) -> None:
    if memo.resolve().is_relative_to(root.resolve()):
        is_hidden = memo.resolve().relative_to(root.resolve()).parts[0].startswith(".")
        if not is_hidden:
            raise PartCoError(f"The cache would lie inside {root}. Choose another cache folder.")


def with_holdout(table: Table, split: Split, seed: int | None) -> Table:
    """A class whose labels a validation split hides is New in the test split too."""
    if seed is None or split == "predict":
        return table
    if split == "test":
        return table.with_old(table.known_when_held_out(seed))
    return replace(table.held_out(seed), copied_labels={})


def _benchmark(dataset: str, split: Split, root: Path | None, download: bool, memo: Path) -> Table:
    if root is None:
        root, download = platformdirs.user_data_path("partco") / dataset, True
    if root.is_file():
        raise PartCoError(f"{root} is a file, not {dataset}. For a CSV, add --data.dataset table.")
    if download:
        benchmarks.download(dataset, root)
    table, faults = scan(benchmarks.read_benchmark(dataset, root, split != "test"), memo)
    if faults:
        path, reason = next(iter(faults.items()))
        raise PartCoError(
            f"{len(faults)} of the images of {dataset} cannot be read, such as {root / path}: "
            f"{reason}. Restore them from the dataset's archive."
        )
    return table


def _split_again(table: Table, split: Split, rule: SplitRule) -> Table:
    """A benchmark keeps its community split, unless `rule` asks for another."""
    if set(rule.changed) <= {"imbalance"}:
        return table
    if rule.chooses_old:
        table = table.with_old(rule.old_among(table.true_names))
    return table if split == "test" else rule.labelling(table)


def _with_tail(table: Table, imbalance: float, seed: int) -> Table:
    tailed = long_tailed(table, imbalance, seed)
    _, sizes = np.unique(tailed.truth[tailed.truth >= 0], return_counts=True)
    say(
        f"The long tail keeps {len(tailed):,} of {len(table):,} images, from {sizes.max():,} in "
        f"a class down to {sizes.min():,}."
    )
    return tailed


def _of_the_user(
    dataset: str,
    split: Split,
    root: Path | None,
    labels: Path | None,
    rule: SplitRule,
    folders: FolderRule,
    memo: Path,
) -> Table:
    if root is None:
        wanted = "FOLDER" if dataset == "folder" else "FILE.csv"
        raise PartCoError(
            f"No data were given. Use --config with a dataset, or --data.root {wanted}."
        )
    if dataset == "folder" or labels is None:
        _keep_cache_outside(root, memo)
    is_csv = root.is_file() and root.suffix.lower() in SHEET_SUFFIXES
    if dataset == "table" or (is_csv and split == "predict"):
        own_memo = memo.with_stem(fingerprint(memo.stem, str(labels), split))
        return read_own(root, labels, split, rule, own_memo)
    if is_csv:
        raise PartCoError(
            f"{root} is not a folder. Give the folder that holds the photographs, or read a CSV "
            "with partco fit --data.dataset table."
        )
    if rule.changed and split != "predict":
        raise SettingError(
            rule.changed[0],
            "needs the images' true classes. For a folder of classes, use --data.dataset table.",
        )
    return _folder(split, root, labels, folders, memo)


def _folder(split: Split, root: Path, labels: Path | None, rule: FolderRule, memo: Path) -> Table:
    if split == "test":
        raise PartCoError("A folder has no test split. Sort other photographs with partco predict.")
    table, faults = scan(read_folder(root, labels, split == "predict", rule), memo)
    table = with_labels_of_copies(without_conflicts(table.without(faults)))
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
