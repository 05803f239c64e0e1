"""A dataset of one's own: images whose names tell no class, and its CSV."""

import csv
from pathlib import Path

import numpy as np

from tests.support.making import photo, save

CLASSES = ("007", "7", "grey heron", "héron, gris", "yes", "鳥")


def write_dataset(folder, each=8, tests=2):
    """The rows, with every column. The last three classes are New."""
    numbers = iter(np.random.default_rng(0).permutation(len(CLASSES) * (each + tests)))
    rows = []
    for label, name in enumerate(CLASSES):
        for index in range(each + tests):
            path = f"images/{next(numbers):03}.png"
            save(photo(label, index), folder / path)
            labelled = label < 3 and index < each // 2
            split = "train" if index < each else "test"
            domain = "NA" if index % 3 else "<b>night</b>"
            rows.append(
                {"path": path, "class": name, "labelled": labelled, "split": split}
                | {"domain": domain}
            )
    return rows


def write_csv(file, rows, without=(), **dialect):
    columns = [column for column in rows[0] if column not in without]
    with Path(file).open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, columns, extrasaction="ignore", **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return file
