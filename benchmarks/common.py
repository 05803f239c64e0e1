"""What several benchmarks need."""

import json
import logging
import platform
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from lightning import Callback, Trainer
from PIL import Image, ImageChops
from safetensors.torch import save_file
from timm import create_model

from partco_lightning import GCDDataModule
from partco_lightning.backbones import Backbone
from partco_lightning.hardware import Processor, has_bfloat16
from partco_lightning.methods import SimGCD

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PRECISION = "bf16-mixed" if has_bfloat16(DEVICE) else "32-true"


def quiet_trainer(*callbacks: Callback, precision: str = PRECISION, **options) -> Trainer:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return Trainer(
        accelerator=DEVICE,
        devices=1,
        precision=precision,
        limit_val_batches=0,
        callbacks=list(callbacks),
        **dict.fromkeys(off, False),
        **options,
    )


def attached(dataset: str, root: Path, backbone: str) -> tuple[GCDDataModule, Backbone]:
    """A DataModule that shares its caches with `partco fit`, and the backbone that it serves."""
    data, host = GCDDataModule(dataset, root), SimGCD(backbone=backbone)
    pretrained = host.backbone
    host.use(data, Processor.choose(DEVICE, PRECISION))
    return data, pretrained


def cub_table(images: list[Path], name: str) -> dict[Path, list[list[str]]]:
    """The rows of one of CUB's tables, less their first column, by the image that it names."""
    folder, rows = images[0].parents[2], defaultdict(list)
    paths = {number: folder / "images" / file for number, file in _rows(folder / "images.txt")}
    for number, *rest in _rows(folder / name):
        rows[paths[number]].append(rest)
    return rows


def cub_keypoints(images: list[Path]) -> list[tuple[np.ndarray, list[str], np.ndarray]]:
    """Each image's visible ones in shares of it, (points, 2), their sideless names, its size."""
    names = {
        number: words[-1] for number, *words in _rows(images[0].parents[2] / "parts/parts.txt")
    }
    table, found = cub_table(images, "parts/part_locs.txt"), []
    for path in images:
        with Image.open(path) as photo:
            size = np.array(photo.size)
        visible = [row for row in table[path] if row[-1] == "1"]
        places = np.array([row[1:3] for row in visible], dtype=float).reshape(-1, 2) / size
        found.append((places.clip(0, 1), [names[row[0]] for row in visible], size))
    return found


def _rows(file: Path) -> list[list[str]]:
    return [line.split() for line in file.read_text().splitlines()]


def write_photos(folder: Path, labelled: int, unlabelled: int, classes: int, size=(500, 375)):
    """JPEGs in the layout of `partco discover`. A class is a pattern in the image's middle.

    Grain makes them as large and as slow to decode as photographs.
    """
    patterns = np.random.default_rng(0).integers(0, 256, (classes, 4, 4, 3))
    grain = Image.effect_noise(size, 14).convert("RGB")

    def write(index: int) -> None:
        rng = np.random.default_rng([1, index])
        label = index % (classes // 2 if index < labelled else classes)
        blotches = rng.integers(100, 140, (8, 8, 3))
        blotches[2:6, 2:6] = patterns[label] + rng.integers(-20, 20, (4, 4, 3))
        image = Image.fromarray(blotches.clip(0, 255).astype(np.uint8)).resize(size)
        home = folder / (f"class{label}" if index < labelled else "unlabelled")
        home.mkdir(parents=True, exist_ok=True)
        ImageChops.add(image, grain, offset=-128).save(home / f"{index}.jpg", quality=90)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(labelled + unlabelled)))


def backbone_named(name: str, work: Path) -> str:
    """`name`, or for `random-small` and `random-base` an untrained ViT of DINOv2's shape."""
    shapes = {"random-small": {}, "random-base": {"embed_dim": 768, "num_heads": 12}}
    return write_random_vit(work / "vit", **shapes[name]) if name in shapes else name


def write_random_vit(folder: Path, **shape: int) -> str:
    """A randomly initialised timm ViT, saved as a local backbone."""
    torch.manual_seed(0)
    name = "vit_small_patch14_dinov2"
    arguments = {"img_size": 224, "init_values": 1.0, **shape}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(create_model(name, **arguments).state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": name, "model_args": arguments}))
    return str(folder)


def machine_name() -> str:
    if DEVICE == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.processor()}, {torch.get_num_threads()} threads"
