"""Any ViT as a class token, patch tokens and a grid. Plain PyTorch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from partco_lightning.backbones.backbone import Backbone

__all__ = ["Backbone"]


def __getattr__(name: str) -> Any:
    """Our own ViT needs timm, which the hooks for other people's do not."""
    if name != "Backbone":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from partco_lightning.backbones.backbone import Backbone

    return Backbone
