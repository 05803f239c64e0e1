"""The versions and the devices."""

import platform

import torch

from partco_lightning.doctor.checks import Doubtful
from partco_lightning.hardware import has_bfloat16, usable_cpus
from partco_lightning.requirements import installed

_FAISS_DISTRIBUTIONS = ("faiss", "faiss-cpu", "faiss-gpu", "faiss-gpu-cu11", "faiss-gpu-cu12")


def versions() -> str:
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    found = [
        _with_version("partco-lightning"),
        f"Python {platform.python_version()}",
        f"torch {torch.__version__} ({cuda})",
        *map(_with_version, ("lightning", "timm", "numpy")),
    ]
    return ", ".join(found)


def one_faiss() -> str:
    names = [name for name in _FAISS_DISTRIBUTIONS if installed(name)]
    found = " and ".join(map(_with_version, names))
    if len(names) > 1:
        advice = f"Run pip uninstall {' '.join(names)}, then install one of them."
        raise Doubtful(f"{found} overwrite each other's files. {advice}")
    return found or "none"


def devices() -> str:
    cpus = f"usable CPUs: {usable_cpus()}, {_formats('cpu')}"
    gpus = [_gpu(index) for index in range(gpu_count())]
    return "; ".join([cpus, *(gpus or ["no GPU"])])


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def why_no_gpu() -> str | None:
    if gpu_count():
        return None
    return "torch sees no GPU" if torch.backends.cuda.is_built() else "this torch has no CUDA"


def _gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    with torch.cuda.device(index):
        return f"GPU {index}: {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, {_formats('cuda')}"


def _formats(device_type: str) -> str:
    return "with bf16" if has_bfloat16(device_type) else "without bf16"


def _with_version(name: str) -> str:
    return f"{name} {installed(name) or 'not installed'}"
