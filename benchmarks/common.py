"""What several benchmarks need: generated photographs, a small ViT, and the machine's name."""

import json
import platform
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from timm import create_model


def write_photos(folder: Path, labelled: int, unlabelled: int, classes: int, size=(500, 375)):
    """JPEGs in the layout of `partco discover`. A class is a pattern in the image's middle."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 256, (classes, 4, 4, 3))
    for index in range(labelled + unlabelled):
        label = index % (classes // 2 if index < labelled else classes)
        blotches = rng.integers(100, 140, (8, 8, 3))
        blotches[2:6, 2:6] = patterns[label] + rng.integers(-20, 20, (4, 4, 3))
        image = Image.fromarray(blotches.clip(0, 255).astype(np.uint8)).resize(size)
        home = folder / (f"class{label}" if index < labelled else "unlabelled")
        home.mkdir(parents=True, exist_ok=True)
        image.save(home / f"{index}.jpg", quality=90)


def write_random_vit(folder: Path, **shape: int) -> str:
    """A randomly initialised timm ViT, saved as a local backbone."""
    torch.manual_seed(0)
    name = "vit_small_patch14_dinov2"
    arguments = {"img_size": 224, "init_values": 1.0, **shape}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(create_model(name, **arguments).state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": name, "model_args": arguments}))
    return str(folder)


def machine_name(device: str = "cpu") -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.processor()}, {torch.get_num_threads()} threads"
