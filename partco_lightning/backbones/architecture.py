"""What a checkpoint keeps of its ViT, so that it is rebuilt with no download."""

from typing import Any

from partco_lightning.backbones.blueprint import Blueprint, create_timm_vit
from partco_lightning.backbones.from_transformers import of_dinov2

Architecture = dict[str, Any]
"""Plain values, which also name the caches, so that a backbone's must never change.

They are {"timm": name, "arguments": ...}, {"dinov2": transformers' config} or {"blueprint": ...}.
"""


def blueprint_of(architecture: Architecture) -> Blueprint | None:
    """None for timm's own models."""
    if "dinov2" in architecture:
        return of_dinov2(architecture["dinov2"])
    if "blueprint" in architecture:
        return Blueprint.of(architecture["blueprint"])
    return None


def build_vit(architecture: Architecture) -> Any:
    """The ViT without its weights. Downloads nothing."""
    blueprint = blueprint_of(architecture)
    if blueprint is None:
        return create_timm_vit(architecture["timm"], architecture["arguments"])
    return blueprint.build()
