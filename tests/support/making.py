"""Small things to test on: photographs, a ViT and a Trainer."""

import json

import numpy as np
import timm
import torch
from lightning import Trainer
from PIL import Image
from safetensors.torch import save_file

from partco_lightning import GCDDataModule

SIZE = 32
NARROW = 128  # the hidden width of a projector, where its size does not matter


def photo(label, index):
    """A class is a pattern of colours in the middle of a grey image."""
    pattern = np.random.default_rng(label).integers(0, 256, (2, 2, 3))
    rng = np.random.default_rng([label, index])
    coarse = rng.integers(20, 40, (4, 4, 3))
    coarse[1:3, 1:3] = pattern + rng.integers(-12, 12, (2, 2, 3))
    return Image.fromarray(coarse.clip(0, 255).astype(np.uint8)).resize((40, 40), Image.NEAREST)


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def write_photos(folder, known=3, classes=6, each=8):
    """Half the images of each known class are labelled. A file's name begins with its class."""
    for label in range(classes):
        for index in range(each):
            home = f"class{label}" if label < known and index < each // 2 else "unlabelled"
            save(photo(label, index), folder / home / f"{label}_{index}.png")
    return folder


def write_vit(folder, name="vit_small_patch14_dinov2", seed=0, **changes):
    arguments = {"img_size": SIZE, "patch_size": 4, "embed_dim": 32, "depth": 3, "num_heads": 2}
    arguments |= {"init_values": 1.0, **changes}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        vit = timm.create_model(name, **arguments)
        for parameter in vit.parameters():  # so that no bias is 0, no gain 1, no attention flat
            parameter.data += 0.1 * torch.randn_like(parameter)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(vit.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": name, "model_args": arguments}))
    return str(folder)


def make_trainer(*callbacks, **options):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    usual = {"accelerator": "cpu", "devices": 1, "max_epochs": 2, "num_sanity_val_steps": 0}
    return Trainer(callbacks=list(callbacks), **{**quiet, **usual, **options})


def make_data(root, dataset="folder", **options):
    return GCDDataModule(dataset, root, **{"batch_size": 16, "image_size": SIZE, **options})


def same_weights(first, second, tolerance=0.0):
    assert first.keys() == second.keys()
    pairs = [(first[k], second[k]) for k in first if isinstance(first[k], torch.Tensor)]
    return all(torch.allclose(a, b, rtol=0, atol=tolerance) for a, b in pairs)
