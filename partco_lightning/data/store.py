"""One tensor per image on disk, in memory-mapped shards that several processes build together."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import BaseFileLock, FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from partco_lightning.errors import PartCoError
from partco_lightning.files import fingerprint, remove_partial, write_whole
from partco_lightning.runtime import progress

FORMAT = "1"
KEY_BYTES = 12
SHARD_IMAGES = 128

Compute = Callable[[list[str]], Tensor]


def lock_for(path: Path) -> BaseFileLock:
    """The lock that guards `path`. The system releases it if its holder is killed."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".lock").touch()
    except OSError as error:
        raise PartCoError(
            f"Cannot write in {path.parent}: {error.strerror}. Free some space there, or choose "
            "another folder with --data.cache_dir."
        ) from error
    return FileLock(path.with_suffix(".lock"))


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write a file of a store. The caller holds its lock."""
    remove_partial(path)
    write_whole(path, save(tensors, {"format": FORMAT, "folder": path.parent.name}))


def load_tensors(path: Path) -> dict[str, Tensor] | None:
    """Map a file of a store; None if it is missing, cut short, or made for another store."""
    try:
        with safe_open(path, framework="pt") as file:
            if file.metadata() != {"format": FORMAT, "folder": path.parent.name}:
                return None
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (FileNotFoundError, SafetensorError):
        return None


class Store:
    """Rows by image key. The folder's name must fingerprint all else that the rows depend on."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._rows: dict[str, tuple[Tensor, int]] = {}
        for path in sorted(folder.glob("*.safetensors")):
            self._open(path)

    def __reduce__(self) -> tuple[type["Store"], tuple[Path]]:
        return Store, (self.folder,)  # a worker maps the files itself

    def missing(self, keys: Iterable[str]) -> list[str]:
        return sorted({key for key in keys if key not in self._rows})

    def __getitem__(self, key: str) -> Tensor:
        shard, row = self._rows[key]
        return shard[row]

    def fill(self, keys: Iterable[str], compute: Compute, what: str, at_once: int = 1) -> None:
        """Compute and store the missing rows, with `at_once` shards in work.

        A process first builds the shards that nobody else has claimed, then waits for the others.
        It makes no collective call, so no rank can time out.
        """
        missing = self.missing(keys)
        pending = [missing[at : at + SHARD_IMAGES] for at in range(0, len(missing), SHARD_IMAGES)]
        with progress(None, what, total=len(missing)) as bar, ThreadPoolExecutor(at_once) as pool:
            each: Any = pool.map if at_once > 1 else map
            for patience in (0, -1):
                claimed_by_others = []
                outcomes = each(partial(self._build, compute, patience), pending)
                for shard, built in zip(pending, outcomes, strict=True):
                    if built:
                        bar.update(len(shard))
                    else:
                        claimed_by_others.append(shard)
                pending = claimed_by_others

    def _build(self, compute: Compute, patience: int, keys: list[str]) -> bool:
        """False if another process is at it."""
        path = self.folder / f"{fingerprint(keys)}.safetensors"
        with suppress(Timeout), lock_for(path).acquire(timeout=patience):
            if not self._open(path):
                packed = np.frombuffer(bytes.fromhex("".join(keys)), dtype=np.uint8)
                rows = compute(keys).cpu().contiguous()
                save_tensors(path, {"keys": torch.tensor(packed).view(-1, KEY_BYTES), "rows": rows})
                self._open(path)
            return True
        return False

    def _open(self, path: Path) -> bool:
        shard = load_tensors(path)
        if shard is None:
            return False
        keys = [key.tobytes().hex() for key in shard["keys"].numpy()]
        if fingerprint(keys) != path.stem:
            return False
        self._rows.update((key, (shard["rows"], row)) for row, key in enumerate(keys))
        return True
