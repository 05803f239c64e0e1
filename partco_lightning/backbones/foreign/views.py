"""Knows cached views again by their tokens, whatever float format a host has cast them to."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class KnownViews:
    """Every method's `tokens` are (views, tokens, dim)."""

    _top_rows: dict[bytes, Tensor] = field(default_factory=dict)
    _checksums: set[int] = field(default_factory=set)

    def add(self, tokens: Tensor, pixels: Tensor) -> None:
        self._top_rows.update(zip(view_keys(tokens), pixels[:, 0, 0].clone()))
        self._checksums.update(_checksums(tokens))

    def include(self, other: KnownViews) -> None:
        self._top_rows.update(other._top_rows)
        self._checksums.update(other._checksums)

    def has_all(self, tokens: Tensor) -> bool:
        has_keys = all(key in self._top_rows for key in view_keys(tokens))
        return has_keys and self._checksums.issuperset(_checksums(tokens))

    def top_rows(self, tokens: Tensor) -> Tensor:
        """Of their pixels' first channel, (views, 1, 1, width), which tell a mirrored view."""
        return torch.stack([self._top_rows[key] for key in view_keys(tokens)])[:, None, None]


def view_keys(tokens: Tensor) -> list[bytes]:
    """From a sample of the values, so that each step can afford them."""
    sample = tokens.detach()[:, :, :: max(1, tokens.shape[2] // 4)].to(torch.bfloat16)
    return [hashlib.sha256(row.tobytes()).digest() for row in sample.float().cpu().numpy()]


def _checksums(tokens: Tensor) -> list[int]:
    bits = tokens.detach().to(torch.bfloat16).contiguous().view(torch.int16)
    return [hash(tuple(sums)) for sums in bits.sum(dim=2, dtype=torch.int32).tolist()]
