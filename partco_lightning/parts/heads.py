"""From patch tokens to one unit vector per image and part."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partco_lightning.queueing import send, take
from partco_lightning.runtime import by_pieces

_HIDDEN = 512
_DROPOUT = 0.1
_MASKS = 1024


def pool_parts(tokens: Tensor, slots: Tensor, count: int) -> Tensor:
    """Average `tokens`, (chosen, dim), by `slots`, (chosen,), into (count, dim); 0 if empty."""
    tokens = tokens.to(torch.promote_types(tokens.dtype, torch.float32))
    sums = tokens.new_zeros(count, tokens.shape[1]).index_add(0, send(slots, tokens.device), tokens)
    sizes = torch.bincount(slots, minlength=count).clamp_min(1)
    return sums / send(sizes[:, None], tokens.device)


def part_means(tokens: Tensor, maps: Tensor, order: int, parts: int) -> tuple[Tensor, Tensor]:
    """The means, (images, parts, dim), and on the CPU the visible ones, (images, parts).

    `tokens`, (chosen, dim), are those of the foreground of `maps`, (images, 2, patches).
    """
    images = len(maps)
    image, patch = (maps[:, 0] > 0).nonzero(as_tuple=True)
    slots = image * parts + maps[image, order, patch] - 1
    means = pool_parts(tokens, slots, images * parts).view(images, parts, tokens.shape[1])
    return means, torch.bincount(slots, minlength=images * parts).view(images, parts) > 0


def _mlp(dim: int, out_dim: int) -> nn.Module:
    return nn.Sequential(nn.Linear(dim, _HIDDEN), nn.GELU(), nn.Linear(_HIDDEN, out_dim))


class PaperHead(nn.Module):
    """Average the tokens of a part, then project."""

    def __init__(self, dim: int, out_dim: int) -> None:
        super().__init__()
        self.mlp = _mlp(dim, out_dim)

    def per_patch(self, tokens: Tensor, places: Tensor, seed: int) -> Tensor:
        return tokens

    def per_part(self, means: Tensor) -> Tensor:
        return F.normalize(self.mlp(means).to(means.dtype), dim=-1)


class ReleaseHead(nn.Module):
    """Project and normalise every patch, then average, as the authors' code does."""

    def __init__(self, dim: int, out_dim: int) -> None:
        super().__init__()
        self.dropout = _DROPOUT
        self.norm = nn.LayerNorm(dim)
        self.linear = nn.Linear(dim, out_dim)
        self.mlp = _mlp(dim, out_dim)

    def per_patch(self, tokens: Tensor, places: Tensor, seed: int) -> Tensor:
        """`places`, (chosen,), numbers the patches across the global batch."""
        masks = [self._masks(tokens, places, seed)] if self.training and self.dropout else []
        return by_pieces(self._project, tokens, *masks)

    def _project(self, tokens: Tensor, masks: Tensor | None = None) -> Tensor:
        x = self.norm(tokens) if masks is None else self.norm(tokens) * masks
        return F.normalize((self.linear(x) + self.mlp(x)).to(x.dtype), dim=-1)

    def per_part(self, means: Tensor) -> Tensor:
        return F.normalize(means, dim=-1)

    def _masks(self, x: Tensor, places: Tensor, seed: int) -> Tensor:
        """Dropout that depends on the seed and a patch's place alone, not on ranks or resumes.

        Each step draws a table of masks and each patch takes one by a hash of its place, which
        costs far less than a fresh mask for every patch of the global batch.
        """
        generator = torch.Generator(x.device).manual_seed(seed)
        kept = torch.rand(_MASKS, x.shape[1], generator=generator, device=x.device) >= self.dropout
        hashed = (places + seed % 2**20) * 0x45D9F3B % 2**32
        hashed = (hashed ^ hashed >> 16) * 0x45D9F3B % 2**32
        return take(kept.to(x.dtype) / (1 - self.dropout), (hashed ^ hashed >> 16) % _MASKS)
