"""The mean and deviation by which a ViT expects its pixels to be normalised."""

from contextlib import suppress
from typing import Any, NamedTuple

from timm import data
from torch import nn


class Normalisation(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]


IMAGENET = Normalisation(data.IMAGENET_DEFAULT_MEAN, data.IMAGENET_DEFAULT_STD)
_CLIP = Normalisation(data.OPENAI_CLIP_MEAN, data.OPENAI_CLIP_STD)
_SIGLIP = Normalisation(data.IMAGENET_INCEPTION_MEAN, data.IMAGENET_INCEPTION_STD)


def normalisation_of(model: nn.Module) -> Normalisation:
    """That of the first ViT in `model` that tells it, one that trains before others."""

    def is_frozen(module: nn.Module) -> bool:
        return not any(parameter.requires_grad for parameter in module.parameters())

    told = (_told_by(module) for module in sorted(model.modules(), key=is_frozen))
    return next(filter(None, told), IMAGENET)


def _told_by(vit: Any) -> Normalisation | None:
    if hasattr(vit, "image_mean") and vit.image_mean is not None:  # open_clip
        return Normalisation(tuple(vit.image_mean), tuple(vit.image_std))
    timm_config = getattr(vit, "pretrained_cfg", None) or {}
    if "mean" in timm_config:
        return Normalisation(tuple(timm_config["mean"]), tuple(timm_config["std"]))
    if hasattr(vit, "ln_pre") and hasattr(vit, "class_embedding"):  # OpenAI's CLIP
        return _CLIP
    if hasattr(getattr(vit, "config", None), "model_type"):
        return _of_transformers(vit.config)
    return None


def _of_transformers(config: Any) -> Normalisation | None:
    """The image processor that was published with the model knows; else its family may."""
    from transformers import ImageProcessingMixin

    processor: dict[str, Any] = {}
    if getattr(config, "name_or_path", ""):
        with suppress(OSError):
            processor, _ = ImageProcessingMixin.get_image_processor_dict(config.name_or_path)
    if "image_mean" in processor:
        return Normalisation(tuple(processor["image_mean"]), tuple(processor["image_std"]))
    if config.model_type.startswith("siglip"):
        return _SIGLIP
    return _CLIP if config.model_type.startswith("clip") else None
