"""Gives each step its part maps: the batch's own, or ones made on the fly."""

from typing import Any

import torch
from torch import Tensor, nn

from partco_lightning import distributed
from partco_lightning.backbones.seam import PatchSource
from partco_lightning.parts.labeller import Labeller, LabellerSettings, choose_sample
from partco_lightning.parts.reading import BatchReader, Inputs
from partco_lightning.parts.sampling import can_sample, sample_images
from partco_lightning.runtime import evaluating

_AT_ONCE = 32


class Mapper:
    """Maps on the fly come from a copy of the ViT's trainable tail, taken before it trains.

    Attributes:
        loader: Where the labeller's sample comes from. Without one it is the first batch.
    """

    def __init__(
        self,
        vit: nn.Module,
        source: PatchSource,
        settings: LabellerSettings,
        reader: BatchReader | None,
    ) -> None:
        self.vit, self.source, self.settings, self.reader = vit, source, settings, reader
        self.loader: Any = None
        self.labeller: Labeller | None = None
        self._stored_parts: tuple[int, int] | None = None
        self._frozen: nn.Module | None = None

    def use_stored(self, num_parts: tuple[int, int], labeller: Labeller | None) -> None:
        """Trust the maps that batches carry."""
        self._stored_parts, self.labeller = num_parts, labeller

    def __call__(self, inputs: Inputs, rows: Tensor) -> tuple[Tensor, tuple[int, int]]:
        """Their maps on the CPU, (len(rows), 2, patches), and the number of parts of each order."""
        if inputs.part_maps is not None and self._stored_parts is not None:
            return inputs.part_maps.cpu()[rows].flatten(2), self._stored_parts
        if self._frozen is None:
            self._frozen = self.source.freeze().eval()
        self._frozen.to(self._device)
        with torch.no_grad():
            labeller = self.labeller = (self.labeller or self._fit(inputs)).to(self._device)
            # One image stands in for none, since not every ViT takes an empty batch.
            tokens = self.source.frozen_tokens(
                self._frozen, rows if len(rows) else rows.new_zeros(1)
            )
            return labeller(tokens)[: len(rows)].flatten(2).cpu(), labeller.num_parts

    def state(self) -> dict[str, Any]:
        return {
            "labeller": self.labeller and self.labeller.state(),
            "frozen": None if self._frozen is None else self._frozen.state_dict(),
        }

    def load(self, state: dict[str, Any]) -> None:
        if state["labeller"] is not None:
            self.labeller = Labeller(**state["labeller"])
        if state["frozen"] is not None:
            self._frozen = self.source.freeze().eval()
            self._frozen.load_state_dict(state["frozen"])

    @property
    def _device(self) -> torch.device:
        return next(self.vit.parameters()).device

    def _fit(self, inputs: Inputs) -> Labeller:
        assert self._frozen is not None
        device = self._device
        if can_sample(self.loader) and self.source.saw_batch:
            tokens = None
        else:
            rows = torch.arange(len(inputs.labels))
            tokens = distributed.gather(self.source.frozen_tokens(self._frozen, rows).float())
            tokens = tokens[choose_sample(distributed.gather(inputs.labels.to(device)))]

        def fit() -> dict[str, Tensor]:
            if tokens is not None:
                return Labeller.fit(tokens, self.settings).state()
            images = sample_images(self.loader, self.reader).to(device, inputs.images.dtype)
            with evaluating(self.vit):
                sample = torch.cat([self.source.dense(some) for some in images.split(_AT_ONCE)])
            return Labeller.fit(sample, self.settings).state()

        return Labeller(**distributed.from_rank_zero(fit))
