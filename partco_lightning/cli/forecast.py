"""The disk and time that a run will need, from a trial on a few of its images."""

import time

from lightning.pytorch.utilities import rank_zero_info

from partco_lightning.cli.config import Setup
from partco_lightning.data.images import CENTRE
from partco_lightning.runtime import evaluating

# In passes of one image through one block: its share of a cached step, and of the other work.
_STEP_BLOCKS, _OTHER_BLOCKS = 1.2, 8


def print_forecast(setup: Setup) -> None:
    data, epochs, backbone = setup.datamodule, setup.trainer.max_epochs or 0, setup.model.backbone
    data.attach(setup.trainer, setup.model, trains=epochs > 0)
    feed = data.feed()
    images, machine = len(feed.table), feed.machine
    rows = list(range(min(images, 8 if machine.device.type == "cpu" else 64)))
    backbone.to(machine.device)
    for _ in range(2):  # the first pass warms up
        start = time.perf_counter()
        pixels = feed.pixels.read(rows, [CENTRE] * len(rows))[0].to(machine.device)
        read = time.perf_counter()
        with evaluating(backbone), machine.autocast():
            backbone(pixels).cpu()
        end = time.perf_counter()
    view, block = (end - start) / len(rows), (end - read) / len(rows) / len(backbone.vit.blocks)
    if feed.cache is None:
        views, disk = images * (2 * epochs + 4), 0
    else:
        views = feed.cache.missing(data.views)
        disk = views * feed.cache.row_bytes
    minutes = (views * view + images * (epochs * _STEP_BLOCKS + _OTHER_BLOCKS) * block) / 60
    duration = f"{minutes / 60:.1f} hours" if minutes > 120 else f"{max(1, round(minutes))} min"
    rank_zero_info(
        f"This needs {disk / 1e9:.1f} GB more disk in {data.cache_dir}, and about {duration}."
        + (" --epochs 0 gives a first answer sooner." if epochs and minutes > 5 else "")
    )
