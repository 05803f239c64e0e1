"""A small random model of each family, saved by its own library, and that library's tokens."""

import copy
import json
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import open_clip
import timm
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

OWN_SIZE, PATCH = 24, 4
MEAN, STD = (0.3, 0.4, 0.6), (0.2, 0.3, 0.25)  # no family's default
TOWER = {
    "image_size": OWN_SIZE,
    "patch_size": PATCH,
    "hidden_size": 32,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


class Saved(NamedTuple):
    """`tokens` maps pixels to the class token and the patch tokens, (images, patches, dim)."""

    source: str
    tokens: Callable
    normalisation: tuple = (MEAN, STD)


def randomised(model):
    """So that no bias is 0, no gain 1, and no attention flat."""
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def of_transformers(folder, kind, storage="whole", **changes):
    model_class = getattr(transformers, kind)
    is_whole = kind in ("CLIPModel", "SiglipModel")
    settings = {"vision_config": TOWER, "text_config": TEXT} if is_whole else TOWER
    model = randomised(model_class(model_class.config_class(**{**settings, **changes})))
    model.save_pretrained(folder, max_shard_size="20KB" if storage == "shards" else "1GB")
    if storage == "pickle":
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    transformers.ViTImageProcessor(image_mean=MEAN, image_std=STD).save_pretrained(folder)
    tower = getattr(model, "vision_model", getattr(model, "vit", model))

    def tokens(pixels):
        is_dino = "dino" in kind.lower()
        output = tower(pixels, **({} if is_dino else {"interpolate_pos_encoding": True}))
        final = output.last_hidden_state
        if "CLIP" in kind:
            final = tower.post_layernorm(final)
        pooled = final[:, 0] if kind.startswith("ViT") else output.pooler_output
        patches = final[:, -pixels[0, 0].numel() // PATCH**2 :]
        return patches.mean(dim=1) if pooled is None else pooled, patches

    return Saved(str(folder), tokens)


def save_open_clip(folder, tower, file="open_clip_pytorch_model.bin", **options):
    text = {"context_length": 4, "vocab_size": 8, "width": 8, "heads": 1, "layers": 1}
    config = {"embed_dim": 8, "vision_cfg": tower, "text_cfg": text, **options}
    model = randomised(open_clip.CLIP(**config))
    folder.mkdir(exist_ok=True)
    (torch.save if file.endswith(".bin") else save_file)(model.state_dict(), folder / file)
    whole = {"model_cfg": config, "preprocess_cfg": {"mean": MEAN, "std": STD}}
    (folder / "open_clip_config.json").write_text(json.dumps(whole))
    return model


def of_open_clip(folder, **options):
    tower = {"image_size": OWN_SIZE, "patch_size": PATCH, "width": 32, "head_width": 16}
    save_open_clip(folder, {**tower, "layers": 2}, **options)

    def tokens(pixels):
        size = tuple(pixels.shape[2:])
        visual = open_clip.create_model(f"local-dir:{folder}", force_image_size=size).visual
        visual.proj, visual.output_tokens = None, True
        return visual.eval()(pixels)

    return Saved(str(folder), tokens)


@timm.models.register_model
def small_siglip(pretrained=False, pretrained_cfg=None, **arguments):
    """open_clip can only name a timm model, and not shape it."""
    shape = {"img_size": OWN_SIZE, "patch_size": PATCH, "embed_dim": 32, "depth": 2, "num_heads": 2}
    return timm.create_model("vit_base_patch16_siglip_224", **{**shape, **arguments})


def of_open_clip_with_timm_tower(folder):
    tower = {"timm_model_name": "small_siglip", "timm_pool": "map", "timm_proj": "none"}
    model = save_open_clip(folder, tower)

    def tokens(pixels):
        visual = copy.deepcopy(model.visual)
        visual.trunk.set_input_size(tuple(pixels.shape[2:]))
        return visual(pixels), visual.trunk.forward_features(pixels)

    return Saved(str(folder), tokens)


def dino_vit(**changes):
    """timm's ViT has the layers and the names of DINO's."""
    shape = {"img_size": OWN_SIZE, "patch_size": PATCH, "embed_dim": 128, "depth": 2}
    arguments = {**shape, "num_heads": 2, "mlp_ratio": 1, "num_classes": 0, **changes}
    return randomised(timm.create_model("vit_base_patch16_224", **arguments))


def dinos_positions(table, rows, columns):
    """It samples the table in steps of side / (count + 0.1)."""
    side = OWN_SIZE // PATCH
    if (rows, columns) == (side, side):
        return table
    down, across = (2 * (torch.arange(n) + 0.5) / (n + 0.1) - 1 for n in (rows, columns))
    places = torch.stack(torch.meshgrid(across, down, indexing="xy"), dim=2)[None]
    image = table.mT.unflatten(2, (side, side))
    return F.grid_sample(image, places, "bicubic", "border", align_corners=False).flatten(2).mT


def as_training_checkpoint(weights):
    teacher = {f"backbone.{name}": tensor for name, tensor in weights.items()}
    teacher["head.mlp.0.weight"] = torch.ones(2, 2)
    return {
        "student": {f"module.{name}": -tensor for name, tensor in teacher.items()},
        "teacher": teacher,
        "optimizer": {"param_groups": [{"lr": np.float64(0.1)}]},
        "args": Namespace(arch="vit_small"),
    }


def of_dino(folder, wrap=dict, **changes):
    vit = dino_vit(**changes)
    folder.mkdir(exist_ok=True)
    torch.save(wrap(vit.state_dict()), folder / "dino.pth")

    def tokens(pixels):
        cut = vit.patch_embed.proj(pixels)
        patches = cut.flatten(2).mT + dinos_positions(vit.pos_embed[:, 1:], *cut.shape[2:])
        first = (vit.cls_token + vit.pos_embed[:, :1]).expand(len(pixels), -1, -1)
        final = vit.norm(vit.blocks(torch.cat([first, patches], dim=1)))
        return final[:, 0], final[:, 1:]

    return Saved(str(folder / "dino.pth"), tokens, (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))


def as_dinov2(weights):
    return {**weights, "mask_token": torch.zeros(1, 128)}


FAMILIES = {
    "vit": partial(of_transformers, kind="ViTForImageClassification"),
    "dino": partial(of_transformers, kind="ViTModel", storage="pickle"),
    "dinov2": partial(of_transformers, kind="Dinov2Model", storage="shards"),
    "dinov2-registers": partial(
        of_transformers, kind="Dinov2WithRegistersModel", use_swiglu_ffn=True
    ),
    "dinov3": partial(of_transformers, kind="DINOv3ViTModel", num_register_tokens=4),
    "clip": partial(of_transformers, kind="CLIPModel", storage="shards"),
    "siglip": partial(of_transformers, kind="SiglipModel"),
    "open_clip": of_open_clip,
    "pth": partial(of_dino, wrap=as_training_checkpoint),
}
VARIANTS = {
    "vit-without-biases": partial(of_transformers, kind="ViTModel", qkv_bias=False),
    "dinov2-pickle": partial(of_transformers, kind="Dinov2Model", storage="pickle"),
    "dinov3-gated": partial(
        of_transformers,
        kind="DINOv3ViTModel",
        storage="pickle",
        use_gated_mlp=True,
        hidden_act="silu",
        query_bias=False,
        value_bias=False,
        rope_theta=50.0,
    ),
    "clip-tower": partial(of_transformers, kind="CLIPVisionModel", hidden_act="gelu"),
    "clip-projected": partial(
        of_transformers, kind="CLIPVisionModelWithProjection", storage="pickle"
    ),
    "siglip-tower": partial(of_transformers, kind="SiglipVisionModel", storage="pickle"),
    "siglip-headless": partial(of_transformers, kind="SiglipVisionModel", vision_use_head=False),
    "open_clip-quick": partial(of_open_clip, file="open_clip_model.safetensors", quick_gelu=True),
    "open_clip-timm": of_open_clip_with_timm_tower,
    "pth-plain": of_dino,
    "pth-dinov2": partial(of_dino, wrap=as_dinov2, init_values=1.0),
}


def write(family, folder):
    return {**FAMILIES, **VARIANTS}[family](Path(folder))
