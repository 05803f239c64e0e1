"""Any ViT as a class token, patch tokens and a grid. Plain PyTorch."""

from partco_lightning.backbones.backbone import Backbone

__all__ = ["Backbone"]
