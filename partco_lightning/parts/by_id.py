"""Stored maps for a host with its own loader, found by the ids in its batches."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any, Iterator, Mapping

import numpy as np
from torch import Tensor

from partco_lightning.errors import PartCoError
from partco_lightning.parts.labeller import Order
from partco_lightning.parts.stored import PartMaps, read_png
from partco_lightning.runtime import progress

_MAP_NAME = re.compile(r"(?P<image>.+?)(_label(_(?P<order>[12]))?)?\.png", re.IGNORECASE)
_NUMBERED = re.compile(r"img_(?P<id>\d+)(_class_.+)?")
_BY_HAND = "Or give maps as a dict from each id to its PNG's path or its array."


class MapsById:
    """`given` is the option `maps`. A folder's PNGs are named after ids, or after image files."""

    def __init__(self, given: Any, dataset: Any, order: Order) -> None:
        self.origin = str(given) if _is_path(given) else "maps"
        if _is_path(given):
            given = _in_folder(Path(given).expanduser(), dataset, order)
        by_id = given if isinstance(given, Mapping) else dict(enumerate(given))
        if not by_id:
            raise PartCoError(f"{self.origin} holds no part maps. Give one for each image.")
        arrays = [_as_array(item) for item in progress(by_id.values(), "Reading part maps")]
        self.parts = PartMaps.imported(arrays, self.origin)
        self._row_of = {_plain(key): row for row, key in enumerate(by_id)}

    def of(self, ids: Any) -> Tensor:
        """(len(ids), 2, rows, columns)."""
        if ids is None:
            raise PartCoError(
                "Stored maps are found by the batch's ids. Let read_batch return "
                "(views, labels, ids, is_labelled)."
            )
        keys = ids.flatten().tolist() if isinstance(ids, (Tensor, np.ndarray)) else list(ids)
        missing = [key for key in keys if key not in self._row_of]
        if missing:
            raise PartCoError(
                f"{self.origin} has no part map for the image with the id {missing[0]!r}. Use the "
                f"maps of this dataset. {_BY_HAND}"
            )
        return self.parts.maps[[self._row_of[key] for key in keys]]


def _in_folder(folder: Path, dataset: Any, order: Order) -> dict[Any, Path]:
    if not folder.is_dir():
        raise PartCoError(f"There is no folder {folder.absolute()} of part maps. Check the path.")
    pngs = _pngs_by_image(folder, order)
    if not pngs:
        raise PartCoError(
            f"There are no PNG maps of the {order} order in {folder}. Check the path."
        )
    numbered: dict[int, list[Path]] = defaultdict(list)
    for name, paths in pngs.items():
        match = _NUMBERED.fullmatch(name)
        if match:
            numbered[int(match["id"])] += paths
    files = dict(_image_files(dataset))
    named = {key: pngs.get(file.name) or pngs.get(file.stem) for key, file in files.items()}
    if numbered and not any(named.values()):
        return {key: _only(paths, f"the id {key}") for key, paths in numbered.items()}
    if not files:
        raise PartCoError(
            f"The maps in {folder} are named after image files, and PartCo cannot tell which file "
            f"an id stands for. Give it the training loader. {_BY_HAND}"
        )
    found = {}
    for key, file in files.items():
        paths = named[key] or []
        if not paths:
            raise PartCoError(f"{folder} has no part map for {file}. Use this dataset's maps.")
        beside = [path for path in paths if path.parent.name == file.parent.name]
        found[key] = _only(beside or paths, str(file))
    return found


def _pngs_by_image(folder: Path, order: Order) -> dict[str, list[Path]]:
    digit = "1" if order == "first" else "2"
    found = defaultdict(list)
    for parent, _, names in os.walk(folder, followlinks=True):
        for name in sorted(names):
            match = _MAP_NAME.fullmatch(name)
            if match and not name.startswith(".") and match["order"] in (None, digit):
                found[match["image"]].append(Path(parent, name))
    return dict(found)


def _only(paths: list[Path], image: str) -> Path:
    if len(paths) > 1:
        raise PartCoError(
            f"Both {paths[0]} and {paths[1]} could be the part map of {image}. Give the folder "
            f"of one dataset. {_BY_HAND}"
        )
    return paths[0]


def _image_files(dataset: Any) -> Iterator[tuple[Any, PurePosixPath]]:
    """Each id and its file, as the datasets that descend from GCD's and torchvision's list them."""
    members = [getattr(dataset, name, None) for name in ("labelled_dataset", "unlabelled_dataset")]
    members += [getattr(dataset, "dataset", None), *getattr(dataset, "datasets", ())]
    members = [member for member in members if member is not None]
    for member in members:
        yield from _image_files(member)
    files = [] if members else _listed_files(dataset)
    ids = getattr(dataset, "uq_idxs", range(len(files)))
    for key, file in zip(ids, files):
        yield _plain(key), PurePosixPath(str(file).replace("\\", "/"))


def _listed_files(dataset: Any) -> list[Any]:
    for name in ("samples", "data", "_images", "_image_files", "_samples"):
        listing = getattr(dataset, name, ())
        listing = getattr(listing, "filepath", listing)  # CUB's is a data frame
        first = next(iter(listing), None)
        if _is_path(first):
            return list(listing)
        if isinstance(first, (tuple, list, np.ndarray)) and _is_path(first[0]):
            return [file for file, *_ in listing]
    return []


def _as_array(item: Any) -> np.ndarray:
    if _is_path(item):
        return read_png(Path(item).expanduser())
    return item.cpu().numpy() if isinstance(item, Tensor) else np.asarray(item)


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike))


def _plain(key: Any) -> Any:
    return key.item() if isinstance(key, (Tensor, np.generic)) else key
