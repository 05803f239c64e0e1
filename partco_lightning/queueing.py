"""Keeps a step from waiting for a GPU.

A GPU works through a queue while Python goes on. To read a result, or to copy from ordinary memory,
waits until that queue is empty. So a step works out its shapes and indices on the CPU.
"""

from __future__ import annotations

import torch
from torch import Tensor


def on_cpu(values: Tensor) -> bool:
    return values.device.type == "cpu"


def send(values: Tensor, device: torch.device) -> Tensor:
    """`values.to(device)`, as one more job in a GPU's queue."""
    if device.type == "cuda" and on_cpu(values):
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def take(rows: Tensor, indices: Tensor) -> Tensor:
    """`rows[indices]`, for indices on the CPU."""
    return rows.index_select(0, send(indices, rows.device))


def candidates(wanted: Tensor) -> Tensor:
    """Indices, on the CPU, that include all where `wanted`, (N,), is true.

    A GPU is not asked which they are: it computes them all, and the caller masks the others out.
    """
    return wanted.nonzero()[:, 0] if on_cpu(wanted) else torch.arange(len(wanted))
