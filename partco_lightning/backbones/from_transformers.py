"""The config of a ViT that transformers saved, as a blueprint."""

import math
from dataclasses import replace
from typing import Any

from partco_lightning.backbones import blueprint, statistics
from partco_lightning.backbones.blueprint import Blueprint, mlp_ratio, require_usual
from partco_lightning.backbones.repository import Repository
from partco_lightning.backbones.statistics import Normalisation
from partco_lightning.errors import PartCoError
from partco_lightning.runtime import say

Config = dict[str, Any]

DINOV2_TYPES = ("dinov2", "dinov2_with_registers")
_FAMILIES = {
    "vit": "vit",
    "dinov3_vit": "dinov3",
    "clip": "clip",
    "clip_vision_model": "clip",
    "siglip": "siglip",
    "siglip_vision_model": "siglip",
}
MODEL_TYPES = (*DINOV2_TYPES, *_FAMILIES)

# A config may leave out what has its default value.
_BASE = {
    "image_size": 224,
    "patch_size": 16,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
}
_SMALL = {**_BASE, "hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
_DEFAULTS: dict[str, Config] = {
    "vit": {**_BASE, "layer_norm_eps": 1e-12},
    "dinov3": {**_SMALL, "layer_norm_eps": 1e-5},
    "clip": {**_BASE, "layer_norm_eps": 1e-5, "hidden_act": "quick_gelu", "patch_size": 32},
    "siglip": {**_BASE, "layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh"},
}
_USUAL_NORMALISATION = {
    "vit": statistics.HALVES,
    "dinov3": statistics.IMAGENET,
    "clip": statistics.CLIP,
    "siglip": statistics.HALVES,
}
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
}


def describe(config: Config, files: Repository) -> dict[str, Any]:
    """The `Architecture` of the model, or of its vision tower."""
    normalisation = published_normalisation(files)
    if config["model_type"] in DINOV2_TYPES:
        if normalisation is None or _is_imagenets(normalisation):
            return {"dinov2": config}
        return {"blueprint": replace(of_dinov2(config), **normalisation._asdict()).stored()}
    family = _FAMILIES[config["model_type"]]
    if normalisation is None and family == "vit":
        say(
            f"{files} has no preprocessor_config.json, so pixels get the mean and deviation 0.5 of "
            "Google's ViT. A DINO needs that file: save its image processor there too."
        )
    tower = config.get("vision_config_dict") or config.get("vision_config") or config
    tower = {**_DEFAULTS[family], **tower}
    require_usual(tower, {"num_channels": 3}, files)
    mean, std = normalisation or _USUAL_NORMALISATION[family]
    eps = tower["layer_norm_eps"]
    if family == "dinov3":
        described = Blueprint(blueprint.ROTARY, _rotary_arguments(tower, files), mean, std, eps)
    else:
        name = blueprint.CLIP if family == "clip" else blueprint.PLAIN
        described = Blueprint(name, _arguments(family, tower, files), mean, std, eps, "plain")
    return {"blueprint": described.stored()}


def of_dinov2(config: Config) -> Blueprint:
    width, ratio = config["hidden_size"], config.get("mlp_ratio", 4)
    is_gated = config.get("use_swiglu_ffn")
    if is_gated:
        hidden = (int(int(width * ratio) * 2 / 3) + 7) // 8 * 8
        ratio = mlp_ratio(width, 2 * hidden)
    arguments = {
        **_shape(config),
        "mlp_ratio": ratio,
        "qkv_bias": config.get("qkv_bias", True),
        "reg_tokens": config.get("num_register_tokens", 0),
        "init_values": 1.0,
    }
    return Blueprint(
        blueprint.GATED if is_gated else blueprint.PLAIN,
        arguments,
        *statistics.IMAGENET,
        norm_eps=config.get("layer_norm_eps", 1e-6),
        resampling="antialiased" if config["model_type"] == "dinov2_with_registers" else "plain",
    )


def published_normalisation(files: Repository) -> Normalisation | None:
    """That of the image processor which was saved with the model, for pixels from 0 to 1."""
    processor = files.config("preprocessor_config.json")
    processor = processor or files.config("processor_config.json").get("image_processor", {})
    if processor.get("do_normalize") is False:
        mean, std = 0.0, 1.0
    elif "image_mean" in processor:
        mean, std = processor["image_mean"], processor["image_std"]
    else:
        return None
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    white = round(255 * factor, 6)
    given = statistics.checked(mean, std, files)
    return Normalisation(*(tuple(value / white for value in values) for values in given))


def _is_imagenets(normalisation: Normalisation) -> bool:
    values = (*normalisation.mean, *normalisation.std)
    usual = (*statistics.IMAGENET.mean, *statistics.IMAGENET.std)
    return all(math.isclose(a, b, abs_tol=1e-6) for a, b in zip(values, usual, strict=True))


def _shape(config: Config) -> Config:
    return {
        "img_size": config["image_size"],
        "patch_size": config["patch_size"],
        "embed_dim": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "num_classes": 0,
    }


def _arguments(family: str, config: Config, source: object) -> Config:
    if config["hidden_act"] not in _ACTIVATIONS:
        raise PartCoError(
            f"{source} has hidden_act {config['hidden_act']!r}. Use a model with one of "
            f"{', '.join(_ACTIVATIONS)}."
        )
    arguments = {
        **_shape(config),
        "mlp_ratio": mlp_ratio(config["hidden_size"], config["intermediate_size"]),
        "act_layer": _ACTIVATIONS[config["hidden_act"]],
        "qkv_bias": config.get("qkv_bias", True),
        "pre_norm": family == "clip",
    }
    if family == "siglip":
        pooling = "map" if config.get("vision_use_head", True) else "avg"
        arguments.update(class_token=False, global_pool=pooling, fc_norm=False)
    return arguments


def _rotary_arguments(config: Config, source: object) -> Config:
    is_gated, has_biases = config.get("use_gated_mlp", False), config.get("query_bias", True)
    usual = {"key_bias": False, "value_bias": has_biases, "proj_bias": True, "mlp_bias": True}
    require_usual(config, {**usual, "hidden_act": "silu" if is_gated else "gelu"}, source)
    return {
        **_shape(config),
        "mlp_ratio": mlp_ratio(config["hidden_size"], config["intermediate_size"]),
        "qkv_bias": has_biases,
        "swiglu_mlp": is_gated,
        "swiglu_align_to": 1,  # so that the gate has a layer of its own
        "num_reg_tokens": config.get("num_register_tokens", 0),
        "rope_temperature": config.get("rope_theta", 100.0),
        "global_pool": "token",
    }
