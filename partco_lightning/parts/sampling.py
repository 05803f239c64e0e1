"""Images to fit the labeller on, from a host's own DataLoader, without disturbing it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from partco_lightning.parts.labeller import choose_sample
from partco_lightning.parts.reading import BatchReader, read_batch
from partco_lightning.runtime import own_random_stream, progress

_LOOKED_AT = 384
_AT_ONCE = 32


def can_sample(loader: Any) -> bool:
    """Whether the loader's images can be fetched by index, which leaves its sampler alone."""
    return (
        isinstance(loader, DataLoader)
        and loader.batch_sampler is not None
        and not isinstance(loader.dataset, IterableDataset)
        and hasattr(loader.dataset, "__len__")
    )


def sample_images(loader: Any, reader: BatchReader | None) -> Tensor:
    """First views of one image per known class, among a few hundred drawn with a fixed seed."""
    with own_random_stream(0):
        drawn = torch.randperm(len(loader.dataset))[:_LOOKED_AT].split(_AT_ONCE)
        batches = DataLoader(
            loader.dataset,
            batch_sampler=[rows.tolist() for rows in drawn],
            collate_fn=loader.collate_fn,
        )
        seen = [read_batch(batch, reader) for batch in progress(batches, "Sampling for parts")]
    labels = torch.cat([batch.labels for batch in seen])
    return torch.cat([batch.images for batch in seen])[choose_sample(labels)]
