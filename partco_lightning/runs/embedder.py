"""The public `Embedder`, which also takes a run."""

import json
from pathlib import Path

import torch
from torch import Tensor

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

        def to_its_space(features: Tensor) -> Tensor:
            return host.sort(torch.arange(len(features)), features).features

        views = (host.zoom_rule, host.portrait)
        return ImageModel(host, host.backbone, record.image_size, identity, *views, to_its_space)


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
