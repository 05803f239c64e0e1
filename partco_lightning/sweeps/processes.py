"""Starts runs in processes of their own, one on each GPU at a time."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import torch

from partco_lightning.hardware import usable_cpus

_SECONDS_TO_STOP = 20


def start_module(
    module: str, arguments: list[str], environment: dict[str, str], log: IO[bytes] | None = None
) -> "subprocess.Popen[bytes]":
    """It imports what this process would, and no file of the working folder hides a package."""
    imports = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    ours = {"PYTHONPATH": imports, "PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}
    return subprocess.Popen(
        [sys.executable, "-m", module, *arguments],
        env={**os.environ, **ours, **environment},
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
    )


def stop(processes: "list[subprocess.Popen[bytes]]") -> None:
    """Gently at first, so that Lightning stops its other ranks."""
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def visible_gpus() -> list[str]:
    """By the names that CUDA_VISIBLE_DEVICES takes: numbers or UUIDs."""
    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [str(index) for index in range(count)]
    return [name.strip() for name in listed.split(",")][:count]


@dataclass(frozen=True)
class Place:
    """The GPUs of one run, or none for a share of the CPU."""

    gpus: list[str]
    environment: dict[str, str]


class Places:
    """Hands out each GPU to one run, and the CPU to `jobs` runs."""

    def __init__(self, gpus: list[str], jobs: int) -> None:
        self._gpus, self._jobs = list(gpus), jobs
        self._on_cpu = 0

    def take(self, gpus: int) -> Place | None:
        """None if a run that needs that many GPUs must wait."""
        if gpus == 0:
            return self._take_cpu()
        if gpus > len(self._gpus):
            return None
        taken, self._gpus = self._gpus[:gpus], self._gpus[gpus:]
        return Place(taken, {"CUDA_VISIBLE_DEVICES": ",".join(taken)})

    def give_back(self, place: Place) -> None:
        self._gpus += place.gpus
        if not place.gpus:
            self._on_cpu -= 1

    def _take_cpu(self) -> Place | None:
        if self._on_cpu == self._jobs:
            return None
        self._on_cpu += 1
        environment = {"CUDA_VISIBLE_DEVICES": ""}
        if self._jobs > 1 and "OMP_NUM_THREADS" not in os.environ:
            environment["OMP_NUM_THREADS"] = str(max(1, usable_cpus() // self._jobs))
        return Place([], environment)
