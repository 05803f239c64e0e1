"""The weights of transformers' ViTs under timm's names. timm has no converter for them."""

import re
from typing import Any

import torch
from timm.models.eva import Eva

from partco_lightning.backbones.weights import Weights, without

_OUTSIDE_THE_VIT = (
    "classifier.",
    "decoder.",
    "logit_",
    "mask_token",
    "pooler.",
    "position_ids",
    "text_model.",
    "text_projection.",
    "visual_projection.",
)
# In order. They cover the names in published files, and those of transformers 5's state_dict().
_RENAMES = {
    r"^(vit|dinov2|dinov2_with_registers|dinov3_vit|vision_model)\.": "",
    r"^embeddings\.": "",
    r"^patch_embeddings?(\.projection)?": "patch_embed.proj",
    r"^position_embedding(s|\.weight)": "pos_embed",
    r"^class_embedding": "cls_token",
    r"^register_tokens": "reg_token",
    r"^pre_layrnorm": "norm_pre",
    r"^(post_)?layernorm": "norm",
    r"^(encoder\.|model\.)?layers?\.": "blocks.",
    r"layernorm_before|layer_norm1": "norm1",
    r"layernorm_after|layer_norm2": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"\.(attention|self_attn)\.(output\.dense|o_proj|out_proj)": ".attn.proj",
    r"\.attention\.attention\.(q|k|v)(uery|ey|alue)": r".attn.\1",
    r"\.(attention|self_attn)\.(q|k|v)_proj": r".attn.\2",
    r"intermediate\.dense|mlp\.(weights_in|up_proj)": "mlp.fc1",
    r"output\.dense|mlp\.(weights_out|down_proj)": "mlp.fc2",
    r"^head\.probe": "attn_pool.latent",
    r"^head\.attention\.": "attn_pool.",
    r"^head\.layernorm": "attn_pool.norm",
    r"^head\.(attn\.)?": "attn_pool.",
}


def to_timm_names(weights: Weights, vit: Any) -> Weights:
    """Without a text tower, a classifier or a projection."""
    renamed = without(_OUTSIDE_THE_VIT, {_renamed(k): tensor for k, tensor in weights.items()})
    if vit.reg_token is None and "reg_token" in renamed and not renamed["reg_token"].numel():
        del renamed["reg_token"]
    for name in ("cls_token", "pos_embed"):  # CLIP's and SigLIP's have fewer axes
        if name in renamed:
            renamed[name] = torch.atleast_2d(renamed[name]).flatten(0, -2)[None]
    if isinstance(vit, Eva):
        renamed = {_in_eva(name, renamed): tensor for name, tensor in renamed.items()}
    _join_query_key_value(renamed)
    _split_pooling_query(renamed)
    return renamed


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _in_eva(name: str, weights: Weights) -> str:
    name = re.sub(r"ls(\d)\.gamma", r"gamma_\1", name)
    name = re.sub(r"attn\.(q|v)\.bias", r"attn.\1_bias", name)
    if "blocks.0.mlp.gate_proj.weight" in weights:
        name = name.replace("fc1", "fc1_x").replace("gate_proj", "fc1_g")
    return name


def _join_query_key_value(weights: Weights) -> None:
    for query in [name for name in weights if ".attn.q." in name]:
        trio = [query.replace(".q.", f".{role}.") for role in "qkv"]
        if all(name in weights for name in trio):
            weights[query.replace(".q.", ".qkv.")] = torch.cat([weights.pop(name) for name in trio])


def _split_pooling_query(weights: Weights) -> None:
    for kind in ("weight", "bias"):
        joined = weights.pop(f"attn_pool.in_proj_{kind}", None)
        if joined is not None:
            query, key_and_value = joined.tensor_split([len(joined) // 3])
            weights[f"attn_pool.q.{kind}"] = query
            weights[f"attn_pool.kv.{kind}"] = key_and_value
