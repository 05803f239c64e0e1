"""The disk and time that a run will need, from a trial on a few of its images."""

import time

from partco_lightning.data.datamodule import GCDDataModule
from partco_lightning.features.views import CENTRE
from partco_lightning.hardware import Processor
from partco_lightning.methods.host import Host
from partco_lightning.runtime import evaluating, say

# In passes of one image through one block: its share of a cached step, and of the other work.
_STEP_BLOCKS, _OTHER_BLOCKS = 1.2, 8


def print_forecast(host: Host, data: GCDDataModule, processor: Processor, epochs: int) -> None:
    host.use(data, processor, trains=epochs > 0)
    feed = data.feed()
    images = len(feed.table)
    per_view, per_block = _seconds_per_image(host, processor)
    if feed.cache is None:
        views, disk = images * (2 * epochs + 4), 0
    else:
        views = feed.cache.missing(data.views)
        disk = views * feed.cache.row_bytes
    blocks = images * (epochs * _STEP_BLOCKS + _OTHER_BLOCKS)
    minutes = (views * per_view + blocks * per_block) / 60
    duration = f"{minutes / 60:.1f} hours" if minutes > 120 else f"{max(1, round(minutes))} min"
    say(
        f"This needs {disk / 1e9:.1f} GB more disk in {data.cache_dir}, and about {duration}."
        + (" --epochs 0 gives a first answer sooner." if epochs and minutes > 5 else "")
    )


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
