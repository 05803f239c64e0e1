"""The parts of any one image, by the run's checkpoint. Importing this takes seconds."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from partco_lightning.backbones import Backbone
from partco_lightning.backbones.weights import below
from partco_lightning.checkpoint import read_checkpoint
from partco_lightning.datasets.views import WHOLE, Renderer
from partco_lightning.embedder import checkpoint_in
from partco_lightning.errors import PartCoError
from partco_lightning.parts.labeller import Labeller, LabellerSettings, choose_sample
from partco_lightning.results.decisions import Labelling, Status
from partco_lightning.review.collection import Collection
from partco_lightning.review.pictures import Pictures, Unreadable
from partco_lightning.training.settings import saved_config

_MOST_SAMPLED = 32


class PartFinder:
    """Uses the run's labeller, if it has distinct parts and its features are there, or fits one."""

    def __init__(self, collection: Collection, pictures: Pictures) -> None:
        path = checkpoint_in(collection.folder)
        if path is None or not path.is_file():
            raise PartCoError(
                f"The parts cannot be shown without the run's model. Restore {path or 'last.ckpt'}."
            )
        checkpoint, record = read_checkpoint(path)
        self._pictures = pictures
        self._backbone, is_pretrained = _backbone_of(checkpoint, record.architecture)
        self._renderer = Renderer(record.image_size, self._backbone.mean, self._backbone.std)
        saved = _saved_labeller(checkpoint) if is_pretrained else None
        if saved is None or saved.num_parts[0] == 1:
            saved = self._fit(Labelling(collection.predictions))
        self._labeller = saved

    @torch.no_grad()
    def parts(self, row: int) -> list[list[int]]:
        """The part of each patch of the whole image, by row and column. 0 is background."""
        maps = self._labeller(self._backbone.patch_tokens(self._prefix(row)))
        return maps[0, 0].tolist()

    @torch.no_grad()
    def _fit(self, labelling: Labelling) -> Labeller:
        labels = np.where(labelling.status == Status.ACCEPTED, labelling.classes, -1)
        prefixes = []
        for row in choose_sample(torch.from_numpy(labels))[:_MOST_SAMPLED].tolist():
            with suppress(Unreadable):
                prefixes.append(self._prefix(row))
        if len(prefixes) < 2:
            raise PartCoError("Too few images are there to find parts. If they moved, use --root.")
        sample = torch.cat(prefixes)
        settings = LabellerSettings(kmeans="torch", num_parts="fine", foreground="attention")
        attention = self._backbone.attention(sample)
        return Labeller.fit(self._backbone.patch_tokens(sample), settings, attention)

    def _prefix(self, row: int) -> Tensor:
        image = self._pictures.open(row, self._renderer.least_side(WHOLE))
        picture = torch.from_numpy(np.array(self._renderer.picture(image, WHOLE)))
        return self._backbone.prefix(self._renderer.normalise(picture[None]))


def _backbone_of(checkpoint: dict[str, Any], architecture: Any) -> tuple[Backbone, bool]:
    """And whether it is as before training. The host is not built, as it may be a user's own."""
    backbone = Backbone(architecture, checkpoint["hyper_parameters"].get("trainable_blocks", 1))
    backbone.load_state_dict(below("backbone.", checkpoint["state_dict"]))
    pretrained = below("pretrained.", checkpoint["state_dict"])  # which `Tuned` keeps
    if pretrained:
        backbone.load_trainable_blocks(pretrained)
    return backbone.eval(), bool(pretrained)


def _saved_labeller(checkpoint: dict[str, Any]) -> Labeller | None:
    data = saved_config(checkpoint).get("data", {})
    if data.get("part_backbone") or data.get("part_features"):  # it is for other features
        return None
    plugin = checkpoint.get("callbacks", {}).get("PartCoCallback", {})
    state = plugin.get("_extra_state", {}).get("labeller")
    return None if state is None else Labeller(**state)
