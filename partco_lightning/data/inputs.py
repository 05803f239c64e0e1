"""A backbone's input for given views: pixels, or the cached tokens of its frozen blocks."""

import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from threading import Lock

import numpy as np
import torch
from lightning import Trainer
from torch import Tensor

from partco_lightning.backbones import Backbone
from partco_lightning.data.images import Renderer, View
from partco_lightning.data.store import SHARD_IMAGES, Store
from partco_lightning.data.table import Table
from partco_lightning.errors import PartCoError
from partco_lightning.files import fingerprint
from partco_lightning.queueing import take
from partco_lightning.runtime import evaluating, progress

_GPU_SHARDS_AT_ONCE = 4  # decoding, computing and writing then overlap


@dataclass(frozen=True)
class Machine:
    """Where and how the run computes."""

    device: torch.device
    precision: str
    autocast: Callable[[], AbstractContextManager[object]]

    @classmethod
    def of(cls, trainer: Trainer | None) -> "Machine":
        if trainer is None:
            return cls(torch.device("cpu"), "32-true", nullcontext)
        plugin = trainer.precision_plugin
        return cls(trainer.strategy.root_device, trainer.precision, plugin.forward_context)


@dataclass(frozen=True)
class Pixels:
    """Decodes images as they are asked for."""

    table: Table
    renderer: Renderer

    def read(self, rows: Sequence[int], *views: Sequence[View]) -> Tensor:
        """(len(views), len(rows), 3, size, size): each of `views` holds one view for each row."""
        return self.renderer.normalise(self.pictures(rows, *views))

    def pictures(self, rows: Sequence[int], *views: Sequence[View]) -> Tensor:
        """The same in 8 bits, (len(views), len(rows), size, size, 3)."""
        size = self.renderer.size
        pictures = np.empty((len(views), len(rows), size, size, 3), np.uint8)

        def render(at: int) -> None:
            image, key = self.renderer.open(self.table.images[rows[at]]), self.table.keys[rows[at]]
            for which, chosen in enumerate(views):
                pictures[which, at] = np.asarray(self.renderer.picture(image, chosen[at], key))

        in_worker = torch.utils.data.get_worker_info() is not None
        with ThreadPoolExecutor(1 if in_worker else None) as pool:
            list(pool.map(render, range(len(rows))))
        return torch.from_numpy(pictures)


@dataclass(frozen=True)
class Tokens:
    """Reads built views from the cache, for `device`."""

    keys: Sequence[str]
    stores: dict[View, Store]
    shape: tuple[int, int]
    device: torch.device

    def read(self, rows: Sequence[int], *views: Sequence[View]) -> Tensor:
        """(len(views), len(rows), tokens, dim) in float16."""
        shape = (len(views), len(rows), *self.shape)
        if self.device.type == "cuda":
            tokens = torch.empty(shape, dtype=torch.half, pin_memory=True)
        else:  # NumPy asks for huge pages, which makes a fresh batch four times quicker to fill
            tokens = torch.from_numpy(np.empty(shape, np.float16))
        filled = tokens.numpy()  # NumPy copies a row four times as fast as torch
        for which, chosen in enumerate(views):
            for at, (row, view) in enumerate(zip(rows, chosen, strict=True)):
                filled[which, at] = self.stores[view][self.keys[row]].numpy()
        return tokens


class HeldTokens:
    """`Tokens`, copied once into their GPU's memory."""

    def __init__(self, tokens: Tokens) -> None:
        count = len(tokens.keys)
        self.first_row = {view: at * count for at, view in enumerate(tokens.stores)}
        shape = (len(self.first_row) * count, *tokens.shape)
        self.rows = torch.empty(shape, dtype=torch.half, device=tokens.device)
        pieces = product(self.first_row.items(), range(0, count, SHARD_IMAGES))
        for (view, first), start in progress(list(pieces), "Loading tokens"):
            rows = range(start, min(start + SHARD_IMAGES, count))
            some = tokens.read(rows, [view] * len(rows))[0]
            self.rows[first + rows.start : first + rows.stop].copy_(some, non_blocking=True)

    def read(self, rows: Sequence[int], *views: Sequence[View]) -> Tensor:
        firsts = [[self.first_row[view] for view in chosen] for chosen in views]
        places = torch.from_numpy(np.array(firsts, np.int64) + np.array(rows, np.int64))
        return take(self.rows, places.flatten()).unflatten(0, places.shape)


Inputs = Pixels | Tokens | HeldTokens


class TokenCache:
    """The tokens that enter a backbone's first trainable block, for some views of each image."""

    def __init__(self, folder: Path, backbone: Backbone, pixels: Pixels, machine: Machine) -> None:
        self.folder, self.backbone, self.pixels, self.machine = folder, backbone, pixels, machine
        size = pixels.renderer.size
        rows, columns = backbone.grid(size, size)
        self.shape = (backbone.num_prefix_tokens + rows * columns, backbone.dim)
        self.row_bytes = 2 * self.shape[0] * self.shape[1]
        self.name = fingerprint(backbone.prefix_fingerprint(), size, machine.precision)
        self._stores: dict[View, Store] = {}
        self._computing = Lock()

    def store(self, view: View) -> Store:
        if view not in self._stores:
            self._stores[view] = Store(self.folder / f"{self.name}-{view}")
        return self._stores[view]

    def missing(self, views: Sequence[View]) -> int:
        """How many of those views of the images are not yet stored."""
        return sum(len(self.store(view).missing(self.pixels.table.keys)) for view in views)

    def obstacle(self, views: Sequence[View], budget_gb: float) -> str | None:
        """Why those views cannot be cached, if they cannot."""
        total = len(views) * len(self.pixels.table) * self.row_bytes / 1e9
        if total > budget_gb:
            return f"{total:.1f} GB of tokens exceed --data.cache_budget_gb {budget_gb:g}"
        needed = self.missing(views) * self.row_bytes / 1e9
        free = shutil.disk_usage(self.folder.parent).free / 1e9
        if needed > free / 2:
            return (
                f"{needed:.1f} GB of tokens exceed half of the {free:.1f} GB free in {self.folder}"
            )
        return None

    def build(self, views: Sequence[View]) -> Tokens:
        """Build what is missing of those views."""
        keys = self.pixels.table.keys
        row_of = {key: row for row, key in enumerate(keys)}
        at_once = _GPU_SHARDS_AT_ONCE if self.machine.device.type == "cuda" else 1
        for view in views:

            def compute(some: list[str], view: View = view) -> Tensor:
                return self.compute([row_of[key] for key in some], view)

            self.store(view).fill(keys, compute, f"Caching tokens ({view})", at_once)
        stores = {view: self.store(view) for view in views}
        return Tokens(keys, stores, self.shape, self.machine.device)

    def compute(self, rows: Sequence[int], view: View) -> Tensor:
        pictures, device = self.pixels.pictures(rows, [view] * len(rows))[0], self.machine.device
        # A new thread starts on GPU 0, which may be another rank's.
        on_device = torch.cuda.device(device if device.type == "cuda" else -1)
        with self._computing, on_device, evaluating(self.backbone), self.machine.autocast():
            pixels = self.pixels.renderer.normalise(pictures.to(device))
            tokens = self.backbone.prefix(pixels).half()
        if not tokens.isfinite().all():
            raise PartCoError(
                "This backbone's tokens do not fit 16-bit floats, so they cannot be cached. "
                "Stream them with --data.cached_views 0."
            )
        return tokens
