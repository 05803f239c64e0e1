"""A backbone as the config and weights from which timm alone builds it."""

from typing import Any

import timm
import torch
from timm.models.eva import Eva
from torch import Tensor, nn

from partco_lightning.backbones.architecture import blueprint_of
from partco_lightning.backbones.backbone import Backbone
from partco_lightning.backbones.blueprint import FORMAT
from partco_lightning.backbones.from_timm import EXPORT_KEY
from partco_lightning.backbones.weights import Weights, load_strictly, without


def timm_config(backbone: Backbone, size: int, crop_share: float) -> dict[str, Any]:
    """A config.json whose model gives the class token of a centre crop of `size` pixels."""
    blueprint = blueprint_of(backbone.architecture)
    described = backbone.architecture if blueprint is None else blueprint.stored()
    arguments = {**described["arguments"], **_pooling(backbone)}
    arguments.update(img_size=size, dynamic_img_size=True)
    arguments.pop("pretrained_cfg_overlay", None)
    return {
        "architecture": described["timm"].partition(".")[0],
        "num_classes": 0,
        "num_features": backbone.dim,
        "global_pool": arguments["global_pool"],
        "model_args": arguments,
        "pretrained_cfg": {
            "input_size": [3, size, size],
            "interpolation": "bicubic",
            "crop_pct": crop_share,
            "crop_mode": "center",
            "mean": list(backbone.mean),
            "std": list(backbone.std),
            "num_classes": 0,
            "first_conv": "patch_embed.proj",
            "classifier": "head",
        },
        EXPORT_KEY: {"format": FORMAT, "norm_eps": described.get("norm_eps")},
    }


@torch.no_grad()
def timm_weights(backbone: Backbone, size: int) -> Weights:
    """The positions are resampled to `size` here, since timm may do that differently."""
    weights = backbone.vit.state_dict()
    if not backbone.pools_by_attention:
        weights = without(("attn_pool.",), weights)
    if "pos_embed" in weights:
        weights["pos_embed"] = _positions(backbone, size)
    return {name: tensor.contiguous() for name, tensor in weights.items()}


@torch.no_grad()
def difference(backbone: Backbone, config: dict[str, Any], weights: Weights) -> float:
    """How far timm's output for a random image is from the class token, as a share of its norm."""
    theirs = timm.create_model(config["architecture"], **config["model_args"]).eval()
    load_strictly(theirs, weights, "the export")
    shape = config["pretrained_cfg"]["input_size"]
    pixels = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    ours = backbone.eval()(pixels)
    return float((theirs(pixels) - ours).norm() / ours.norm())


def _pooling(backbone: Backbone) -> dict[str, Any]:
    """timm places the final norm by the kind of pooling, unless it is told where."""
    vit = backbone.vit
    if backbone.pools_by_attention:
        kind = "map"
    elif vit.cls_token is None:
        kind = "avg"
    else:
        kind = "token"
    before, after = (not isinstance(norm, nn.Identity) for norm in (vit.norm, vit.fc_norm))
    if isinstance(vit, Eva):
        return {"global_pool": kind, "use_post_transformer_norm": before, "use_fc_norm": after}
    return {"global_pool": kind, "fc_norm": after}


def _positions(backbone: Backbone, size: int) -> Tensor:
    """What the ViT adds to each token. timm wants rows for the registers too, which are 0."""
    vit = backbone.vit
    embedded = vit._pos_embed(torch.zeros(1, *backbone.grid(size, size), backbone.dim))
    tokens = embedded[0] if isinstance(embedded, tuple) else embedded
    of_patches = tokens[:, backbone.num_prefix_tokens :]
    if vit.no_embed_class:
        return of_patches
    of_prefix = vit.pos_embed[:, : -vit.patch_embed.num_patches]
    padding = torch.zeros(1, backbone.num_prefix_tokens - of_prefix.shape[1], backbone.dim)
    return torch.cat([of_prefix, padding, of_patches], dim=1)
