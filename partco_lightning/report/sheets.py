"""Contact sheets: photographs with their parts or attention painted over them, as PNG bytes."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from PIL import Image
from torch import Tensor

from partco_lightning.datasets.images import open_or_blank
from partco_lightning.datasets.table import Table
from partco_lightning.features.views import CENTRE, WHOLE, Renderer, View
from partco_lightning.parts.labeller import Order
from partco_lightning.parts.stored import PartMaps

_TILE, _GAP, _ACROSS = 128, 4, 8


def examples(table: Table, count: int) -> list[int]:
    """Rows spread evenly over the table."""
    return np.linspace(0, len(table) - 1, min(count, len(table))).round().astype(int).tolist()


def part_sheet(table: Table, parts: PartMaps, order: Order, count: int = 24) -> bytes:
    """Below each image, its parts; and below those its sub-parts, if the loss uses them."""
    colours = np.concatenate(
        [colormaps[name](range(n)) for name, n in (("tab10", 10), ("tab20b", 20))]
    )
    columns = []
    for row in examples(table, count):
        photo = _tile(table, row, WHOLE)
        columns.append([photo])
        for grid in parts.maps[row, : 1 if order == "first" else 2].numpy().astype(int):
            paint = np.where(grid[..., None] > 0, colours[(grid - 1) % len(colours), :3], 0)
            columns[-1].append(_painted(photo, paint, Image.Resampling.NEAREST))
    return _sheet(columns)


def attention_sheet(table: Table, rows: Sequence[int], attention: Tensor) -> bytes:
    """`attention`, (images, heads, rows, columns), is of centre crops. Heads are averaged."""
    columns = []
    for row, weights in zip(rows, attention.float().mean(dim=1).cpu().numpy(), strict=True):
        photo = _tile(table, row, CENTRE)
        # A few outlying patches take much of a ViT's attention, and would set the scale.
        paint = colormaps["inferno"](weights / max(np.quantile(weights, 0.98), 1e-12))[..., :3]
        columns.append([photo, _painted(photo, paint, Image.Resampling.BILINEAR)])
    return _sheet(columns)


def _tile(table: Table, row: int, view: View) -> Image.Image:
    renderer = Renderer(_TILE)
    image = open_or_blank(table.images[row], table.keys[row], renderer.least_side(view))
    return renderer.picture(image, view)


def _painted(photo: Image.Image, paint: np.ndarray, resample: Image.Resampling) -> Image.Image:
    layer = Image.fromarray((255 * paint).astype(np.uint8)).resize(photo.size, resample)
    return Image.blend(photo, layer, 0.65)


def _sheet(columns: list[list[Image.Image]]) -> bytes:
    step, depth = _TILE + _GAP, len(columns[0])
    size = (min(len(columns), _ACROSS) * step, -(-len(columns) // _ACROSS) * depth * step)
    sheet = Image.new("RGB", (size[0] - _GAP, size[1] - _GAP), "white")
    for index, column in enumerate(columns):
        band, across = divmod(index, _ACROSS)
        for down, tile in enumerate(column):
            sheet.paste(tile, (across * step, (band * depth + down) * step))
    content = io.BytesIO()
    sheet.save(content, "PNG", compress_level=1)
    return content.getvalue()
