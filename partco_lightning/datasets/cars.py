"""Stanford Cars, whose official download is gone, in the copies that circulate."""

import csv
from pathlib import Path
from typing import Any

from scipy.io import loadmat

from partco_lightning.datasets.table import Listing
from partco_lightning.errors import warn

MARKERS = (
    "devkit/cars_train_annos.mat",
    "cars_train_annos.mat",
    "anno_train.csv",
    "cars_annos.mat",
)


def cars(folder: Path, train: bool) -> Listing:
    if _find(folder, "cars_train_annos.mat").is_file():
        return _devkit(folder, train)
    if (folder / "anno_train.csv").is_file():
        return _class_folders(folder, train)
    return _merged(folder, train)


def _find(folder: Path, name: str) -> Path:
    return folder / name if (folder / name).is_file() else folder / "devkit" / name


def _matlab(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return loadmat(file, squeeze_me=True)


def _names(matlab: dict[str, Any]) -> dict[int, str]:
    return {index: str(name) for index, name in enumerate(matlab["class_names"])}


def _listing(
    folder: Path, split: str, rows: list[tuple[str, int]], names: dict[int, str]
) -> Listing:
    """Rows of (file name, class from 1), in file-name order, wherever the copy keeps the images.

    They lie in `cars_train/`, in that folder doubled, or in class folders below `train/`.
    """
    homes = (f"cars_{split}", split, f"car_data/{split}", f"car_data/car_data/{split}")
    home = next((folder / name for name in homes if (folder / name).is_dir()), None)
    if home is None:
        raise FileNotFoundError(2, "no images", str(folder / homes[0]))
    found = {path.name: path for path in sorted(home.rglob("*.jpg"))}
    rows = sorted(rows)
    images = [found.get(name, home / name) for name, _ in rows]
    return Listing(images, [label - 1 for _, label in rows], names)


def _devkit(folder: Path, train: bool) -> Listing:
    file = _find(folder, "cars_train_annos.mat" if train else "cars_test_annos_withlabels.mat")
    rows = [(str(row["fname"]), int(row["class"])) for row in _matlab(file)["annotations"]]
    names = _names(_matlab(_find(folder, "cars_meta.mat")))
    return _listing(folder, "train" if train else "test", rows, names)


def _csv(path: Path) -> list[list[str]]:
    return [row for row in csv.reader(path.read_text("utf-8-sig").splitlines()) if any(row)]


def _class_folders(folder: Path, train: bool) -> Listing:
    split = "train" if train else "test"
    rows = [(row[0], int(row[5])) for row in _csv(folder / f"anno_{split}.csv")]
    names = dict(enumerate(",".join(row) for row in _csv(folder / "names.csv")))
    return _listing(folder, split, rows, names)


def _merged(folder: Path, train: bool) -> Listing:
    if not (folder / "car_ims").is_dir():  # this file's names fit no other copy's images
        raise FileNotFoundError(2, "no devkit", str(folder / MARKERS[0]))
    warn(
        "This copy of Stanford Cars (car_ims) numbers its images differently, so other images are "
        "labelled and results are not comparable with most papers. Use a copy with the devkit."
    )
    matlab = _matlab(folder / "cars_annos.mat")
    rows = [row for row in matlab["annotations"] if bool(row["test"]) != train]
    images = [folder / str(row["relative_im_path"]) for row in rows]
    return Listing(images, [int(row["class"]) - 1 for row in rows], _names(matlab))
