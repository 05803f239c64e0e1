"""The public `Embedder`, which also takes a run."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from partco_lightning.features.embedder import BackboneEmbedder, ImageModel


class Embedder(BackboneEmbedder):
    """Maps images to unit features, (images, dim), and remembers them by the images' content.

    A backbone gives its class token. A run gives what its `embeddings.npy` holds.

    Args:
        source: A backbone's Hugging Face or timm name, or its local path.
            Or a run's folder, or a checkpoint of one.
        view: `centre` is the centre crop, or the run's own zoom. `whole` is the squeezed image.
        image_size: Side of a view in pixels. By default 224, or a run's own.
        device: By default a GPU, if there is one.
        precision: `32-true`, `bf16-mixed` or `16-mixed`.
        cache_dir: By default the user's cache folder.
    """

    def _load(self, source: str) -> ImageModel:
        path = checkpoint_in(Path(source).expanduser())
        if path is None:
            return super()._load(source)
        # Hosts are LightningModules, and a backbone alone needs no Lightning.
        from partco_lightning.methods.record import read_checkpoint
        from partco_lightning.runs.settings import saved_host

        checkpoint, record = read_checkpoint(path)
        host = saved_host(checkpoint)
        host.on_load_checkpoint(checkpoint)
        identity = (record.host, record.architecture, repr(dict(host.hparams)))
        module = _SortingSpace(host)
        return ImageModel(module, host.backbone, record.image_size, identity, host.zoom_rule)


class _SortingSpace(nn.Module):
    def __init__(self, host: Any) -> None:
        super().__init__()
        self.host = host

    def forward(self, pixels: Tensor) -> Tensor:
        return self.host.sort(torch.arange(len(pixels)), self.host(pixels)).features


def checkpoint_in(path: Path) -> Path | None:
    """None for anything that is no run."""
    if path.suffix == ".ckpt":
        return path
    if (path / "last.ckpt").exists():
        return path / "last.ckpt"
    if (path / "metrics.json").exists():  # of validate, test or predict
        metrics = json.loads((path / "metrics.json").read_bytes())
        return path / metrics.get("checkpoint", "../last.ckpt")
    return None
