"""The pictures that a run has the facts for."""

import io
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from matplotlib import colormaps
from PIL import Image
from torch import Tensor

from partco_lightning.cache.view_source import ViewSource
from partco_lightning.datasets.images import open_or_blank
from partco_lightning.datasets.load import Split
from partco_lightning.datasets.table import Table
from partco_lightning.datasets.views import CENTRE, WHOLE, Renderer, View
from partco_lightning.methods.host import Host
from partco_lightning.metrics import GROUPS
from partco_lightning.parts.labeller import Order
from partco_lightning.parts.stored import PartMaps
from partco_lightning.results import plots
from partco_lightning.results.outcome import Outcome
from partco_lightning.runtime import evaluating

CAPTIONS = {
    "parts": "Object parts. One colour is one part, and the background is dark.",
    "crops": "Below each image, the squares that the zoom cuts from it.",
    "attention": "Where the model looks: the class token's attention in the last block.",
    "losses": "The terms of the training loss, and all else that the method logged.",
    "accuracy": "Accuracy during training. The result is the last epoch's, not the best.",
    "errors": "Errors within and between known (Old) and new classes.",
    "class_sizes": "Sizes of the classes found, against the true ones.",
    "k": "The score of each number of classes that was tried.",
}

_TILE, _GAP, _ACROSS = 128, 4, 8


def diagnostics(outcome: Outcome, host: Host, split: Split) -> dict[str, Callable[[], bytes]]:
    """What draws each PNG, by the names in `CAPTIONS`. None makes a collective call."""
    table, history, parts = outcome.table, outcome.curves, host.data.parts
    drawers: dict[str, Callable[[], bytes]] = {}
    if examples(table, 1):
        if parts is not None and split == "train":
            drawers["parts"] = partial(part_sheet, table, parts, "first", count=8)
        source = host.data.view_source(split)
        if zoomed := host.image_descriptor.zoomed_views(source):
            drawers["crops"] = partial(_crop_sheet, table, zoomed)
        drawers["attention"] = partial(_attention, host, source)
    losses: list[str] = [name for name in history if name.removeprefix("balanced_") not in GROUPS]
    if losses:
        drawers["losses"] = partial(plots.curves, history, losses, "Loss")
    scores: list[str] = [name for name in ("all", "old", "new") if len(history.get(name, ())) > 1]
    if scores:
        drawers["accuracy"] = partial(plots.curves, history, scores, "Accuracy, %")
    clusters, classes = outcome.scored
    if len(classes):
        drawers["errors"] = partial(plots.errors, clusters, classes, len(table.known))
        drawers["class_sizes"] = partial(plots.class_sizes, clusters, classes, len(table.known))
    if outcome.estimate is not None and outcome.estimate.scores:
        drawers["k"] = partial(plots.count_scores, outcome.estimate)
    return drawers


def _attention(host: Host, source: ViewSource) -> bytes:
    rows = examples(source.table, 8)
    pixels = source.pixels.read(rows, [CENTRE] * len(rows))[0].to(host.device)
    with evaluating(host), source.processor.autocast():
        attention = host.backbone.attention(host.prompted(pixels))
    return attention_sheet(source.table, rows, attention)


def _crop_sheet(table: Table, zoomed: list[View]) -> bytes:
    views = [WHOLE, *zoomed]
    return _sheet([[_tile(table, row, view) for view in views] for row in examples(table, 16)])


def examples(table: Table, count: int) -> list[int]:
    """Rows spread evenly over those that may be shown."""
    rows = [row for row, key in enumerate(table.keys) if key not in table.private]
    return [rows[round(at)] for at in np.linspace(0, len(rows) - 1, min(count, len(rows)))]


def part_sheet(table: Table, parts: PartMaps, order: Order, count: int = 24) -> bytes:
    """Below each image, its parts; and below those its sub-parts, if the loss uses them."""
    columns = []
    for row in examples(table, count):
        photo, maps = _tile(table, row, WHOLE), parts.maps[row, : 1 if order == "first" else 2]
        columns.append([photo, *(with_parts(photo, grid) for grid in maps)])
    return _sheet(columns)


def attention_sheet(table: Table, rows: Sequence[int], attention: Tensor) -> bytes:
    """`attention`, (images, heads, rows, columns), is of centre crops."""
    photos = [_tile(table, row, CENTRE) for row in rows]
    return _sheet([[x, with_attention(x, its)] for x, its in zip(photos, attention, strict=True)])


def with_parts(photo: Image.Image, parts: Tensor) -> Image.Image:
    """`parts` is (rows, columns), with 0 for the background."""
    palettes = [colormaps[name](range(n)) for name, n in (("tab10", 10), ("tab20b", 20))]
    colours, grid = np.concatenate(palettes), parts.numpy().astype(int)
    paint = np.where(grid[..., None] > 0, colours[(grid - 1) % len(colours), :3], 0)
    return _painted(photo, paint, Image.Resampling.NEAREST)


def with_attention(photo: Image.Image, attention: Tensor) -> Image.Image:
    """`attention` is (heads, rows, columns). Heads are averaged."""
    weights = attention.float().mean(dim=0).cpu().numpy()
    # A few outlying patches take much of a ViT's attention, and would set the scale.
    paint = colormaps["inferno"](weights / max(np.quantile(weights, 0.98), 1e-12))[..., :3]
    return _painted(photo, paint, Image.Resampling.BILINEAR)


def _tile(table: Table, row: int, view: View) -> Image.Image:
    renderer = Renderer(_TILE)
    image = open_or_blank(table.images[row], table.keys[row], renderer.least_side(view, row))
    return renderer.picture(image, view, row=row)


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
