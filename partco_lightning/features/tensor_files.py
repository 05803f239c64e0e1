"""The cache's files: safetensors that know their folder and their checksum."""

import zlib
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from partco_lightning.files import remove_partial, write_whole

FORMAT = "2"
_WITHOUT_CHECKSUM = "1"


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
