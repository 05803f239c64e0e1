"""Running the command, here or in other processes, and reading what it wrote."""

import csv
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

from partco_lightning.cli import main
from tests.support.making import SIZE

REPOSITORY = Path(__file__).parents[2]


def small(vit, root, epochs=2, batch=16):
    """Flags that shrink any config to a few steps."""
    return [
        *("--data.root", root, "--model.backbone", vit, "--trainer.max_epochs", epochs),
        *("--data.image_size", SIZE, "--data.batch_size", batch, "--trainer.accelerator", "cpu"),
        *("--trainer.precision", "32-true", "--trainer.enable_progress_bar", "false"),
    ]


def partco(*args):
    main([str(arg) for arg in args])


def start(*args, **environment):
    """Start Python with those arguments."""
    own = {k: v for k, v in os.environ.items() if not k.startswith("PL_")}
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        env={**own, "PYTHONPATH": str(REPOSITORY), "OMP_NUM_THREADS": "1", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    try:
        output, _ = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0, output[-5000:]
    return output


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def rows(run, name="predictions.csv"):
    with (Path(run) / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def metrics(run):
    return json.loads((Path(run) / "metrics.json").read_text())


def checkpoint(run):
    return torch.load(Path(run) / "last.ckpt", weights_only=True)
