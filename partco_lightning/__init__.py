"""Part-level contrastive learning for Generalized Category Discovery."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from partco_lightning.cli.photos import discover, predict
    from partco_lightning.data.datamodule import GCDDataModule
    from partco_lightning.errors import PartCoError, PartCoWarning
    from partco_lightning.metrics import GCDAccuracy
    from partco_lightning.parts.module import PartCo
    from partco_lightning.plugin.callback import PartCoCallback
    from partco_lightning.plugin.mixin import PartCoLoss

__all__ = [
    "GCDAccuracy",
    "GCDDataModule",
    "PartCo",
    "PartCoCallback",
    "PartCoError",
    "PartCoLoss",
    "PartCoWarning",
    "discover",
    "predict",
]

# Imported on first use, so that `partco --help` need not wait for torch.
_HOMES = {
    "GCDAccuracy": "metrics",
    "GCDDataModule": "data.datamodule",
    "PartCo": "parts.module",
    "PartCoCallback": "plugin.callback",
    "PartCoError": "errors",
    "PartCoLoss": "plugin.mixin",
    "PartCoWarning": "errors",
    "discover": "cli.photos",
    "predict": "cli.photos",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
