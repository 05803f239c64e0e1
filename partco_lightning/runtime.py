"""Seeds, progress bars, number formats and piece sizes, shared by every layer."""

import hashlib
import os
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm

from partco_lightning.distributed import rank

_PIECE_ROWS, _ROUND_ROWS = 2048, 256


def derive_seed(*source: object) -> int:
    """A seed that depends on `source` alone, the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(source).encode()).digest()[:7], "little")


def run_seed() -> int:
    """The seed given to Lightning's `seed_everything`, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


@contextmanager
def own_random_stream(seed: int) -> Iterator[None]:
    """Seed the CPU generators of Python, NumPy and torch, and put them back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each submodule gets its own mode back."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, mode in modes:
            part.training = mode


def progress(steps: Iterable[Any] | None, what: str, total: int | None = None) -> "tqdm[Any]":
    """A progress bar on rank 0, shown once the work has taken a second."""
    return tqdm(steps, desc=what, total=total, delay=1, mininterval=1, disable=rank() != 0)


def full_precision(like: Tensor) -> torch.autocast:
    """Switch autocast off: similarities divided by 0.07 need more than 8 bits."""
    return torch.autocast(like.device.type, enabled=False)


def product_dtype(like: Tensor) -> torch.dtype:
    """The number format in which a matrix product of `like` is computed now."""
    kind = like.device.type
    casts = torch.is_autocast_enabled(kind) and like.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if casts else like.dtype


def by_pieces(function: Callable[..., Tensor], *columns: Tensor) -> Tensor:
    """`function(*columns)`, which must treat each row on its own.

    A CPU is quickest on pieces that fit its cache, and it compiles a product for each new number of
    rows. So the last piece is filled up to a round one.
    """
    rows = len(columns[0])
    if not rows or not columns[0].is_cpu:
        return function(*columns)
    *whole, last = zip(*(column.split(_PIECE_ROWS) for column in columns), strict=True)
    filled = [F.pad(piece, (0, 0, 0, -rows % _ROUND_ROWS), value=1) for piece in last]
    results = [function(*pieces) for pieces in whole]
    return torch.cat([*results, function(*filled)[: len(last[0])]])


def has_bfloat16(device_type: str) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulation is slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and torch.cpu._is_avx512_bf16_supported()
