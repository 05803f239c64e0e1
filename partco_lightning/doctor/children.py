"""Runs a function in other processes, so that a crash or a hang there is only a failed check."""

import os
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from partco_lightning.doctor.checks import Failed

_PATIENCE_SECONDS = 75
_PROGRAM = f"from {__name__} import serve; serve()"


class Children:
    """One process for each of `environments`. None outlives the `with` block."""

    def __init__(
        self, folder: Path, task: Callable[[], Any], environments: Sequence[dict[str, str]]
    ) -> None:
        self._task, self._environments = task, environments
        self._folders = [folder / str(index) for index in range(len(environments))]
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> "Children":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def start(self) -> None:
        for folder, environment in zip(self._folders, self._environments, strict=True):
            self._processes.append(_launch(folder, self._task, environment))

    def results(self) -> list[Any]:
        """What the task returned in each. Starts them, unless that was done."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        try:
            if not self._processes:
                self.start()
            while not self._have_finished():
                if time.monotonic() > deadline:
                    raise Failed(f"no answer within {_PATIENCE_SECONDS} s")
                time.sleep(0.1)
        finally:
            self._stop()
        return [pickle.loads((folder / "result").read_bytes()) for folder in self._folders]

    def _have_finished(self) -> bool:
        statuses = [process.poll() for process in self._processes]
        for folder, status in zip(self._folders, statuses, strict=True):
            if status:
                raise Failed(f"a process ended with status {status}: {_last_words(folder)}")
        return None not in statuses

    def _stop(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()


def serve() -> None:
    """What a child does, in its own folder."""
    task = pickle.loads(Path("task").read_bytes())
    Path("result").write_bytes(pickle.dumps(task()))


def rank_environments(ranks: int) -> list[dict[str, str]]:
    """With LOCAL_RANK set, Lightning starts no process of its own."""
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(_free_port()),
        "WORLD_SIZE": str(ranks),
        "NODE_RANK": "0",
        "GROUP_RANK": "0",
    }
    if sys.platform == "linux":
        shared |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _launch(
    folder: Path, task: Callable[[], Any], environment: dict[str, str]
) -> "subprocess.Popen[bytes]":
    folder.mkdir(parents=True)
    (folder / "task").write_bytes(pickle.dumps(task))
    imports = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    with (folder / "log").open("wb") as log:
        return subprocess.Popen(
            [sys.executable, "-c", _PROGRAM],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": imports, "OMP_NUM_THREADS": "1", **environment},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def _last_words(folder: Path) -> str:
    """The last line that names an error. torch may print warnings after it."""
    lines = (folder / "log").read_text(errors="replace").strip().splitlines()
    errors = [line for line in lines if "error" in line.lower()]
    return (errors or lines or ["it printed nothing"])[-1]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
