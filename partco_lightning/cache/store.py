"""One tensor per image on disk, in memory-mapped shards that several processes build together."""

import os
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from partco_lightning.datasets.images import KEY_BYTES
from partco_lightning.files import fingerprint, lock_for, remove_partial, write_whole
from partco_lightning.hardware import usable_cpus
from partco_lightning.runtime import progress

SHARD_IMAGES = 128

Compute = Callable[[list[int]], Tensor]
"""Rows of a table to a tensor for each."""

FORMAT = "2"
_WITHOUT_CHECKSUM = "1"


class Store:
    """Tensors by image key. The folder's name must fingerprint all else that they depend on."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._rows: dict[str, tuple[Tensor, int]] = {}
        self._unsaved: dict[str, Tensor] = {}
        paths = sorted(folder.glob("*.safetensors"))
        self._unchecked = {path: _keys_of(map_tensors(path), path) for path in paths}

    def __getitem__(self, key: str) -> Tensor:
        if key in self._unsaved:
            return self._unsaved[key]
        shard, row = self._rows[key]
        return shard[row]

    def is_saved(self, key: str) -> bool:
        return key in self._rows

    def missing(self, keys: Iterable[str]) -> list[str]:
        """Those of `keys` that no intact shard holds. Only the shards that claim one are read."""
        wanted = set(keys) - self._rows.keys() - self._unsaved.keys()
        claims = [path for path, held in self._unchecked.items() if not wanted.isdisjoint(held)]
        with ThreadPoolExecutor(usable_cpus()) as pool:
            list(progress(pool.map(self._open, claims), "Checking the cache", len(claims)))
        return sorted(wanted - self._rows.keys())

    def fill(
        self,
        keys: Sequence[str],
        compute: Compute,
        what: str,
        lost: Collection[int] = (),
        at_once: int = 1,
    ) -> None:
        """Compute and store what is missing, with `at_once` shards in work.

        A process first builds the shards that nobody else has claimed, then waits for the others.
        It makes no collective call, so no rank can time out.

        Args:
            keys: The key of each row of the table.
            compute: Asked for the rows that are missing.
            what: For the progress bar.
            lost: Rows whose result is kept in memory alone. `compute` may add to them.
            at_once: Threads.
        """
        with suppress(OSError):
            os.utime(self.folder)  # `partco cache` takes this for its last use
        row_of = {key: row for row, key in enumerate(keys)}
        missing = [(key, row_of[key]) for key in self.missing(keys)]
        starts = range(0, len(missing), SHARD_IMAGES)
        pending = [dict(missing[start : start + SHARD_IMAGES]) for start in starts]
        with progress(None, what, total=len(missing)) as bar, ThreadPoolExecutor(at_once) as pool:
            each: Any = pool.map if at_once > 1 else map
            for patience in (0, -1):
                claimed_by_others = []
                outcomes = each(partial(self._build, compute, lost, patience), pending)
                for shard, built in zip(pending, outcomes, strict=True):
                    if built:
                        bar.update(len(shard))
                    else:
                        claimed_by_others.append(shard)
                pending = claimed_by_others

    def _build(
        self, compute: Compute, lost: Collection[int], patience: int, shard: dict[str, int]
    ) -> bool:
        """False if another process is at it. `shard` maps keys to rows."""
        path = self._path_of(list(shard))
        with suppress(Timeout), lock_for(path).acquire(timeout=patience):
            if not self._open(path):
                results = compute(list(shard.values())).cpu()
                sound = torch.tensor([row not in lost for row in shard.values()])
                for key, result, is_sound in zip(shard, results, sound, strict=True):
                    if not is_sound:
                        self._unsaved[key] = result.clone()
                keys = [key for key in shard if key not in self._unsaved]
                if sound.all():
                    self._save(keys, results)
                elif keys:
                    with lock_for(self._path_of(keys)):
                        self._save(keys, results[sound])
            return True
        return False

    def _save(self, keys: list[str], rows: Tensor) -> None:
        packed = np.frombuffer(bytes.fromhex("".join(keys)), dtype=np.uint8)
        path = self._path_of(keys)
        save_tensors(path, {"keys": torch.tensor(packed).view(-1, KEY_BYTES), "rows": rows})
        self._open(path)

    def _open(self, path: Path) -> bool:
        self._unchecked.pop(path, None)
        shard = map_tensors(path)
        keys = _keys_of(shard, path)
        if shard is None or not keys or not is_intact(path):
            return False
        self._rows.update((key, (shard["rows"], row)) for row, key in enumerate(keys))
        return True

    def _path_of(self, keys: list[str]) -> Path:
        return self.folder / f"{fingerprint(keys)}.safetensors"


def _keys_of(shard: dict[str, Tensor] | None, path: Path) -> list[str]:
    """Empty for a file that is no shard of its folder."""
    if shard is None or shard.keys() != {"keys", "rows"}:
        return []
    keys = [key.tobytes().hex() for key in shard["keys"].numpy()]
    return keys if fingerprint(keys) == path.stem else []


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """The caller holds the file's lock."""
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    metadata = {"format": FORMAT, "folder": path.parent.name, "crc32": _checksum(tensors)}
    remove_partial(path)
    write_whole(path, save(tensors, metadata))


def load_tensors(path: Path) -> dict[str, Tensor] | None:
    """None if the file is missing, damaged, or made for another folder."""
    tensors = map_tensors(path)
    return tensors if tensors is not None and is_intact(path) else None


def map_tensors(path: Path) -> dict[str, Tensor] | None:
    """`load_tensors` without reading the values, and so without checking them."""
    return _mapped(path)[0]


def is_intact(path: Path) -> bool:
    """A process reads a file for this once, unless the file changes."""
    status = path.stat()
    return _is_intact(path.absolute(), status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=2**16)
def _is_intact(path: Path, *stamp: int) -> bool:
    tensors, metadata = _mapped(path)
    if tensors is None:
        return False
    if "crc32" in metadata:
        return metadata["crc32"] == _checksum(tensors)
    return metadata["format"] == _WITHOUT_CHECKSUM


def _mapped(path: Path) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            known = metadata.get("format") in (FORMAT, _WITHOUT_CHECKSUM)
            if not known or metadata.get("folder") != path.parent.name:
                return None, {}
            return {name: file.get_tensor(name) for name in file.keys()}, metadata  # noqa: SIM118
    except (FileNotFoundError, SafetensorError):
        return None, {}


def _checksum(tensors: dict[str, Tensor]) -> str:
    value = 0
    for name, tensor in sorted(tensors.items()):
        value = zlib.crc32(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode(), value)
        value = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, value)
    return f"{value:08x}"
