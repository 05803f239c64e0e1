"""The disk and time that a run will need, from a trial on a few of its images."""

import time

from partco_lightning.cache_folder import size_text
from partco_lightning.data.datamodule import GCDDataModule
from partco_lightning.features.tokens import TokenCache
from partco_lightning.features.views import CENTRE, WHOLE
from partco_lightning.hardware import Processor
from partco_lightning.methods.host import Host
from partco_lightning.runtime import evaluating, say

# In passes of one image through one block: its share of a cached step, and of the other work.
_STEP_BLOCKS, _OTHER_BLOCKS = 1.2, 14
_COUNTING_BLOCKS, _MOST_COUNTED = 0.7, 10_000


def print_forecast(host: Host, data: GCDDataModule, processor: Processor, epochs: int) -> None:
    """`host` must be in use on `data`."""
    feed = data.feed()
    images = len(feed.table)
    per_view, per_block = _seconds_per_image(host, processor)
    if feed.cache is None:
        views, disk = images * (2 * epochs + (12 if epochs else 7)), 0
    else:
        views = _missing_views(data, feed.cache)
        disk = views * feed.cache.row_bytes
    blocks = images * (epochs * _STEP_BLOCKS + _OTHER_BLOCKS)
    if host.settings.num_classes == "auto":
        blocks += _COUNTING_BLOCKS * min(images, _MOST_COUNTED)
    minutes = (views * per_view + blocks * per_block) / 60
    duration = f"{minutes / 60:.1f} hours" if minutes > 120 else f"{max(1, round(minutes))} min"
    say(
        f"This needs {size_text(disk)} more disk in {data.cache_dir}, and about {duration}."
        + (" --epochs 0 gives a first answer sooner." if epochs and minutes > 5 else "")
    )


def _missing_views(data: GCDDataModule, cache: TokenCache) -> int:
    """The boxes are not found yet, so an image without its whole view lacks its zoomed one too."""
    others = [view for view in data.views_trained_on() if view != WHOLE]
    return 2 * cache.missing([WHOLE]) + cache.missing(others)


def _seconds_per_image(host: Host, processor: Processor) -> tuple[float, float]:
    """To decode and embed a view, and to pass it through one block."""
    feed, backbone = host.data.feed(), host.backbone.to(processor.device)
    count = min(len(feed.table), 8 if processor.device.type == "cpu" else 64)
    for _ in range(2):  # the first pass warms up
        start = time.perf_counter()
        pixels = feed.pixels.read(range(count), [CENTRE] * count)[0].to(processor.device)
        read = time.perf_counter()
        with evaluating(backbone), processor.autocast():
            backbone(pixels).cpu()
        end = time.perf_counter()
    return (end - start) / count, (end - read) / count / len(backbone.vit.blocks)
