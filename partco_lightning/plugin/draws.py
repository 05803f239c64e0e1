"""A host's dataset, frozen into a few draws of its augmentation."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset


@dataclass(frozen=True)
class StoredView:
    """Stands in a sample for a view whose tokens are that row of the cache."""

    row: int


class CachedDraws(Dataset):
    """Each item is one of its draws at random, with tokens in place of the views.

    Other attributes are those of the host's dataset.
    """

    def __init__(self, dataset: Any, draws: list[list[Any]], tokens: np.ndarray) -> None:
        self._dataset, self._draws, self._tokens = dataset, draws, tokens

    def __len__(self) -> int:
        return len(self._draws)

    def __getitem__(self, index: int) -> Any:
        draws = self._draws[index]
        return map_leaves(draws[int(torch.randint(len(draws), ()))], self._read)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # such as `__getitems__`, which would fetch pixels
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def _read(self, leaf: Any) -> Any:
        """As float32: under autocast to bfloat16, `torch.cat` refuses float16."""
        if not isinstance(leaf, StoredView):
            return leaf
        return torch.from_numpy(self._tokens[leaf.row]).float()


def is_view(leaf: Any) -> bool:
    is_image = isinstance(leaf, Tensor) and leaf.ndim == 3 and len(leaf) == 3
    return is_image and leaf.is_floating_point()


def views_in(sample: Any) -> list[Tensor]:
    leaves: list[Any] = []
    map_leaves(sample, leaves.append)
    return [leaf for leaf in leaves if is_view(leaf)]


def set_views_aside(draws: list[Any], first_row: int) -> tuple[list[Any], list[Tensor]]:
    """The draws of one image with `StoredView`s, and its distinct views, from `first_row` on."""
    distinct: list[Tensor] = []

    def replaced(leaf: Any) -> Any:
        if not is_view(leaf):
            return copy.deepcopy(leaf)  # out of a worker's shared memory, which holds a file open
        same = [at for at, view in enumerate(distinct) if torch.equal(view, leaf)]
        if not same:
            distinct.append(leaf)
        return StoredView(first_row + (same[0] if same else len(distinct) - 1))

    return [map_leaves(draw, replaced) for draw in draws], distinct


def map_leaves(nest: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(nest, dict):
        return {key: map_leaves(item, change) for key, item in nest.items()}
    if not isinstance(nest, (list, tuple)):
        return change(nest)
    items = [map_leaves(item, change) for item in nest]
    return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
