"""What a labels file says of the images in a folder."""

import posixpath
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

from partco_lightning.datasets.labels_csv import plain_name, read_labels
from partco_lightning.errors import PartCoError
from partco_lightning.runtime import say


def given_labels(
    file: Path, column: str, root: Path, paths: list[str], folders: Collection[str]
) -> tuple[dict[int, str], dict[str, str]]:
    """The label of each row of `paths` that `file` mentions, and its paths that name no image."""
    finder = ImageFinder(root, paths)
    given: dict[int, tuple[int, str]] = {}
    unmatched: dict[str, int] = {}
    for number, written, label in read_labels(file, column, names=folders):
        row, label = finder.row_of(written), plain_name(label)
        if row is None:
            unmatched.setdefault(written, number)
            continue
        earlier, other = given.setdefault(row, (number, label))
        if other != label:
            raise PartCoError(
                f"Row {number} of {file} labels {written!r} as {label!r}, but row {earlier} "
                f"labels it as {other!r}. Keep one of them."
            )
    if len(unmatched) > len(given):
        written, number = next(iter(unmatched.items()))
        raise PartCoError(
            f"Row {number} of {file} names {written!r}, which is no image in {root}, and most rows "
            f"are like it. Write each path from that folder, like {paths[0]!r}."
        )
    reasons = {path: f"row {row} of {file.name} names no image" for path, row in unmatched.items()}
    return {row: label for row, (_, label) in given.items()}, reasons


def spelled_alike(labels: dict[int, str], folders: Collection[str]) -> dict[int, str]:
    """Labels that differ only in letter case get a folder's spelling, or else the commonest."""
    folders_like = defaultdict(list)
    for name in sorted(folders):
        folders_like[name.casefold()].append(name)
    commonest: dict[str, str] = {}
    spelling = {}
    for label, _ in sorted(Counter(labels.values()).items(), key=lambda item: (-item[1], item[0])):
        alike = [label] if label in folders else folders_like[label.casefold()]
        if len(alike) > 1:
            raise PartCoError(
                f"The label {label!r} could mean the folder {alike[0]!r} or {alike[1]!r}. Spell "
                "it as one of them."
            )
        spelling[label] = alike[0] if alike else commonest.setdefault(label.casefold(), label)
        if spelling[label] != label:
            say(f"The label {label!r} is taken for {spelling[label]!r}.")
    return {row: spelling[label] for row, label in labels.items()}


class ImageFinder:
    """Finds an image by its path as a person or another system wrote it."""

    def __init__(self, root: Path, paths: list[str]) -> None:
        # A CSV's cells come without the spaces around them.
        self._rows = {_composed(path.strip()): row for row, path in enumerate(paths)}
        self._rows.update((_composed(path), row) for row, path in enumerate(paths))
        folders = (root.as_posix(), root.resolve().as_posix(), root.name)
        self._prefixes = ["", *(_composed(f"{folder}/") for folder in folders)]
        self._root_within = _composed(f"/{root.resolve().name}/")

    def row_of(self, written: str) -> int | None:
        path = _composed(posixpath.normpath(written.replace("\\", "/")))
        spellings = [_composed(written), *map(path.removeprefix, self._prefixes)]
        if path.startswith("/") or path[1:3] == ":/":  # the same folder, on another machine
            spellings.append(path.partition(self._root_within)[2])
        return next((self._rows[text] for text in spellings if text in self._rows), None)


def _composed(text: str) -> str:
    """macOS spells accented file names with other code points than a keyboard does."""
    return unicodedata.normalize("NFC", text)
