"""From a name or a path to a ViT with strictly loaded weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from safetensors.torch import load_file
from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from partco_lightning.backbones.dinov2 import Dinov2, to_timm_names
from partco_lightning.errors import PartCoError

Architecture = dict[str, Any]
"""Plain values that rebuild a ViT: {"dinov2": config}, or {"timm": name, "arguments": ...}."""

_CHOICES = (
    "Use a timm ViT such as vit_base_patch16_224.dino, a Hugging Face DINOv2 such as "
    "facebook/dinov2-small, or the path of a folder that holds either."
)
_HUB_ERRORS = (EntryNotFoundError, HfHubHTTPError, HFValidationError, OSError)


def build_vit(architecture: Architecture) -> Any:
    """The ViT without its weights. Downloads nothing."""
    if "dinov2" in architecture:
        return Dinov2(architecture["dinov2"])
    name, arguments = architecture["timm"], architecture["arguments"]
    with torch.device("meta"):
        probe = timm.create_model(name, **arguments)
    if not isinstance(probe, VisionTransformer | Eva):
        raise PartCoError(f"{name} is not a plain ViT, so it has no patch tokens. {_CHOICES}")
    return timm.create_model(name, **{**arguments, "dynamic_img_size": True})


def load_vit(source: str) -> tuple[Any, Architecture]:
    """The ViT that `source` names, and what a checkpoint needs to rebuild it."""
    path = Path(source).expanduser()
    if not path.exists() and timm.is_model(source.removeprefix("timm/")):
        return _load_timm(source.removeprefix("timm/"))
    folder = path.parent if path.is_file() else path
    try:
        config = json.loads(_fetch(source, folder, "config.json").read_bytes())
    except json.JSONDecodeError as error:
        raise PartCoError(f"The config.json of {source} is damaged: {error}.") from error
    architecture = _architecture(config, source)
    vit = build_vit(architecture)
    weights = read_weights(path if path.is_file() else _fetch(source, folder, "model.safetensors"))
    if "dinov2" in architecture:
        weights = to_timm_names(weights)
    vit.reset_classifier(0)
    classifier = ("head.", "head_dist.", "classifier.")
    load_strictly(vit, {k: v for k, v in weights.items() if not k.startswith(classifier)}, source)
    return vit, architecture


def read_weights(path: Path) -> dict[str, Any]:
    """Read a safetensors or torch file without running any code in it."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError as error:
        raise PartCoError(f"{path} does not exist. Check the path.") from error
    except Exception as error:  # the unpickler fails in many ways on a file of another kind
        raise PartCoError(
            f"{path} is damaged, or holds more than tensors and plain values. Use another copy."
        ) from error


def load_strictly(module: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    """Load every weight and nothing else, or name what does not fit."""
    wanted = module.state_dict()
    faults = {
        "missing": [name for name in wanted if name not in weights],
        "unexpected": [name for name in weights if name not in wanted],
        "of another shape": [
            f"{name} {tuple(weights[name].shape)}, not {tuple(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in weights and weights[name].shape != tensor.shape
        ],
    }
    found = [f"{len(names)} {kind} ({names[0]})" for kind, names in faults.items() if names]
    if found:
        raise PartCoError(
            f"The weights in {source} do not match the model: {'; '.join(found)}. "
            "Use weights saved from the same architecture."
        )
    module.load_state_dict(weights)


def _load_timm(name: str) -> tuple[Any, Architecture]:
    architecture = {"timm": name, "arguments": {"num_classes": 0}}
    try:
        vit = build_vit(architecture)
        pretrained = timm.create_model(name, pretrained=True, num_classes=0)
    except (*_HUB_ERRORS, RuntimeError) as error:
        raise PartCoError(
            f"Cannot get pretrained weights for {name} ({type(error).__name__}). Check the name "
            "and the connection, or give the path of a folder with the downloaded model."
        ) from error
    load_strictly(vit, pretrained.state_dict(), name)
    return vit, architecture


def _fetch(source: str, folder: Path, name: str) -> Path:
    if folder.is_dir():
        if not (folder / name).is_file():
            raise PartCoError(
                f"{folder} has no {name}. A local backbone is a folder with config.json and "
                "model.safetensors, as transformers' save_pretrained and timm's save_for_hf write."
            )
        return folder / name
    try:
        return Path(hf_hub_download(source, name))
    except _HUB_ERRORS as error:
        raise PartCoError(
            f"The backbone {source!r} is no path or timm model, and Hugging Face did not serve it "
            f"({type(error).__name__}). {_CHOICES}"
        ) from error


def _architecture(config: dict[str, Any], source: str) -> Architecture:
    if config.get("model_type") in ("dinov2", "dinov2_with_registers"):
        return {"dinov2": config}
    if not timm.is_model(config.get("architecture", "")):
        raise PartCoError(
            f"{source} holds a {config.get('model_type', 'unknown')!r} model. {_CHOICES}"
        )
    arguments = {**config.get("model_args", {}), "num_classes": 0}
    if config.get("global_pool"):
        arguments["global_pool"] = config["global_pool"]
    statistics = config.get("pretrained_cfg", {})
    arguments["pretrained_cfg_overlay"] = {
        key: tuple(statistics[key]) for key in ("mean", "std") if key in statistics
    }
    return {"timm": config["architecture"], "arguments": arguments}
