"""A folder of photographs: each sub-folder is a known class, and the rest is to be sorted."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from partco_lightning.datasets.given_labels import given_labels, spelled_alike
from partco_lightning.datasets.labels_csv import plain_name
from partco_lightning.datasets.listing import list_images
from partco_lightning.datasets.table import Table
from partco_lightning.errors import require_integer, warn

_UNLABELLED = ("unlabelled", "unlabeled")


@dataclass(frozen=True)
class FolderRule:
    """Where the labels are: how deep the classes' folders lie, and in which column of a CSV."""

    class_depth: int = 1
    label_column: str = "label"

    def __post_init__(self) -> None:
        require_integer("class_depth", self.class_depth, 1, 100)


USUAL_FOLDERS = FolderRule()


def read_folder(
    root: Path,
    labels_file: Path | None = None,
    sort_all: bool = False,
    rule: FolderRule = USUAL_FOLDERS,
) -> Table:
    """List `root`. Rows of `labels_file` override the folders; `sort_all` ignores both."""
    paths, skipped = list_images(root)
    if sort_all:
        return table_of(root, paths, [""] * len(paths), skipped)
    names = [class_of(path, rule.class_depth) for path in paths]
    folders = set(names) - {""}
    _warn_of_twins(folders)
    if labels_file is not None:
        given, unmatched = given_labels(labels_file, rule.label_column, root, paths, folders)
        skipped.update(unmatched)
        for row, name in spelled_alike(given, folders).items():
            names[row] = name
    _suggest_depth(paths, names, rule.class_depth)
    return table_of(root, paths, names, skipped)


def table_of(root: Path, paths: list[str], names: list[str], skipped: dict[str, str]) -> Table:
    """A name is empty where the image has no label."""
    known = sorted(set(names) - {""})
    number = {name: label for label, name in enumerate(known)}
    labels = np.array([number.get(name, -1) for name in names], dtype=np.int64)
    images = [root / path for path in paths]
    return Table(images, paths, labels, np.full_like(labels, -1), known, skipped=skipped)


def class_of(path: str, depth: int = 1) -> str:
    folders = path.split("/")[:-1][:depth]
    if len(folders) < depth or any(name.lower() in _UNLABELLED for name in folders):
        return ""
    return plain_name(folders[-1])


def without_conflicts(table: Table) -> Table:
    """Copies of one image with different labels would tie those classes together, so they go."""
    copies = defaultdict(list)
    for row in table.labelled:
        copies[table.keys[row]].append(row)
    conflicts = {}
    for rows in copies.values():
        first_of = {table.labels[row]: row for row in reversed(rows)}
        for row in rows if len(first_of) > 1 else ():
            other = next(first for label, first in first_of.items() if label != table.labels[row])
            conflicts[table.paths[row]] = (
                f"the same image as {table.paths[other]}, which has another label; keep one"
            )
    return table.without(conflicts) if conflicts else table


def with_labels_of_copies(table: Table) -> Table:
    """Notes the label of each unlabelled image that is a copy of a labelled one."""
    label_of = {table.keys[row]: int(table.labels[row]) for row in table.labelled}
    copies = [row for row in table.unlabelled.tolist() if table.keys[row] in label_of]
    return replace(table, copied_labels={table.keys[r]: label_of[table.keys[r]] for r in copies})


def _warn_of_twins(folders: set[str]) -> None:
    counts = Counter(name.casefold() for name in folders)
    twins = sorted(name for name in folders if counts[name.casefold()] > 1)
    if twins:
        warn(
            f"The folders {', '.join(map(repr, twins[:6]))} differ only in letter case, which is "
            "ambiguous. They count as different classes. If they are one, merge them."
        )


def _suggest_depth(paths: list[str], names: list[str], depth: int) -> None:
    """Sites that each hold folders of the same species look like classes."""
    homes = defaultdict(set)
    for path, name in zip(paths, names, strict=True):
        if name and name == class_of(path, depth):
            homes[class_of(path, depth + 1)].add(name)
    shared = sorted(inner for inner, outer in homes.items() if inner and len(outer) > 1)
    if shared and "" not in homes:
        warn(
            f"Several classes have a sub-folder {shared[0]!r}. If the folders at that depth are "
            f"the classes, add --data.class_depth {depth + 1}."
        )
