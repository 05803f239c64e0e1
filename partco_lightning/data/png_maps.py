"""Part maps as the PartCo authors store them: a grey PNG per image, one pixel per patch."""

import io
from pathlib import Path, PurePath, PurePosixPath

import numpy as np
import torch
from PIL import Image

from partco_lightning.datasets.benchmarks import BENCHMARKS
from partco_lightning.datasets.table import Table
from partco_lightning.errors import PartCoError
from partco_lightning.files import write_whole
from partco_lightning.parts.labeller import Order
from partco_lightning.parts.stored import PartMaps, read_png
from partco_lightning.runtime import progress


def png_names(dataset: str, table: Table, order: Order) -> list[str]:
    """Each image's file, relative to the authors' `partco_labels` folder."""
    if order == "both":
        raise PartCoError("PNG part maps hold one order. Choose --partco.order first or second.")
    benchmark = BENCHMARKS.get(dataset)
    if benchmark is None or benchmark.map_file is None:
        return [f"{_kept_inside(path)}_label.png" for path in table.paths]
    indices = table.official_rows or range(len(table))
    # CIFAR's and ImageNet's names hold the official class id. It only finds the file.
    return [
        benchmark.map_file.format(
            order=order,
            digit=1 if order == "first" else 2,
            index=index,
            stem=PurePosixPath(path).stem,
            folder=PurePosixPath(path).parent.name,
            original=original,
        )
        for index, path, original in zip(indices, table.paths, table.original, strict=True)
    ]


def _kept_inside(path: str) -> str:
    """A table's paths may be absolute or lead upwards, and a map must stay in its folder."""
    steps = path.removeprefix(PurePath(path).drive).lstrip("/").split("/")
    return "/".join("__" if step == ".." else step for step in steps)


def write_png_maps(folder: Path, names: list[str], maps: torch.Tensor) -> None:
    """Write maps of one order, (images, rows, columns)."""
    for name, grid in zip(progress(names, "Writing part maps"), maps, strict=True):
        content = io.BytesIO()
        Image.fromarray(grid.numpy()).save(content, "PNG")
        write_whole(folder / name, content.getbuffer())


def read_png_maps(folder: Path, names: list[str], grid: tuple[int, int]) -> PartMaps:
    """Read one map per name. They serve as either order; ids are renumbered without gaps."""
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise PartCoError(
            f"{len(missing)} of {len(names)} part maps are missing from {folder}, such as "
            f"{missing[0]}. --data.part_maps must name the folder that holds that path."
        )
    maps = [_read(folder / name, grid) for name in progress(names, "Reading part maps")]
    return PartMaps.imported(maps, folder)


def _read(path: Path, grid: tuple[int, int]) -> np.ndarray:
    found = read_png(path)
    if found.shape != grid:
        raise PartCoError(
            f"The part map {path} has a {found.shape[0]}x{found.shape[1]} grid, but the backbone's "
            f"is {grid[0]}x{grid[1]}. Use maps made for this patch size, or leave out "
            "--data.part_maps."
        )
    return found
