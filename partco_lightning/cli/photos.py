"""From a folder of photographs to classes, with no config."""

import json
from pathlib import Path
from typing import Any

import torch

from partco_lightning.cli import CONFIGS
from partco_lightning.cli.commands import run
from partco_lightning.cli.config import Setup
from partco_lightning.cli.forecast import print_forecast
from partco_lightning.errors import PartCoError, require_range

_BATCH_SIZE = 128
_FEWEST_STEPS = 8


def discover(
    photos: str | Path,
    out: str | Path | None = None,
    *,
    labels: str | Path | None = None,
    num_classes: int | None = None,
    epochs: int | None = None,
    backbone: str | Path | None = None,
    cache_dir: str | Path | None = None,
    seed: int = 0,
) -> Path:
    """Sort the unlabelled photographs into known and new classes. Returns the results' folder.

    Args:
        photos: Each sub-folder is a known class. `unlabelled/` and loose images are sorted.
        out: Folder for the results. By default a new one in `runs/`.
        labels: A CSV with the columns path and label, which overrides the folders.
        num_classes: Known and new classes together. By default it is estimated.
        epochs: 0 gives a first answer without training. By default 20.
        backbone: By default DINOv2: the base model on a GPU, the small one on a CPU.
        cache_dir: Where tokens and part maps go. By default the user's cache folder.
        seed: Seeds the training and the clustering.
    """
    epochs = 20 if epochs is None else epochs
    require_range("epochs", epochs, 0, 100_000)
    size = "base" if torch.cuda.is_available() else "small"
    settings = {
        "data.labels": labels,
        "model.init_args.backbone": backbone or f"facebook/dinov2-{size}",
        "model.init_args.num_classes": "auto" if num_classes is None else num_classes,
        "trainer.max_epochs": epochs,
        "trainer.limit_val_batches": 0,  # there is no truth to score against
        "seed_everything": seed,
    }
    recipe = ["--config", str(CONFIGS / "tuned.yaml")]
    return run("fit", [*recipe, _arguments(photos, out, cache_dir, settings)], _adapt)


def predict(
    ckpt_path: str | Path,
    photos: str | Path,
    out: str | Path | None = None,
    *,
    cache_dir: str | Path | None = None,
) -> Path:
    """Sort every image below `photos` into a trained run's classes. Returns the results' folder."""
    return run("predict", [_arguments(photos, out, cache_dir, {"ckpt_path": ckpt_path})])


def _arguments(photos: Any, out: Any, cache_dir: Any, more: dict[str, Any]) -> str:
    """One device, since DDP would start the caller's program again."""
    settings = {"data.dataset": "folder", "data.root": photos, "data.cache_dir": cache_dir}
    settings |= {"out": out, "trainer.devices": 1, **more}
    given = {key: value for key, value in settings.items() if value is not None}
    return f"--config={json.dumps(given, default=str, ensure_ascii=False)}"


def _adapt(setup: Setup) -> None:
    """Fit the batch to the collection, and say what is ahead."""
    data, count = setup.datamodule, setup.model.settings.num_classes
    table = data.table()
    if count != "auto" and not len(table.known) <= count <= len(table.known) + len(
        table.unlabelled
    ):
        raise PartCoError(
            f"Cannot make {count} classes of {len(table.known)} known ones and "
            f"{len(table.unlabelled)} unlabelled images. --num-classes counts known and new "
            "classes together; leave it out to have it estimated."
        )
    if len(table) < 2:
        raise PartCoError(f"{data.root} holds one image. Sorting needs at least two.")
    size = min(_BATCH_SIZE, max(len(table) // _FEWEST_STEPS, 16), len(table))
    data.batch_size = setup.config.data.batch_size = size
    print_forecast(setup)
