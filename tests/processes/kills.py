"""Kills `partco fit` at seeded moments, resumes it, and compares it with an unbroken run.

python -m tests.processes.kills --kills 20
"""

import argparse
import os
import random
import signal
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

from tests.support import miniatures
from tests.support.commands import checkpoint, partco, rows, small
from tests.support.making import same_weights, write_vit

# What must be on disk before the kill, and the share of a whole run that passes before we look.
MOMENTS = {
    "saving a checkpoint": ("run/.last.ckpt.*.partial", 0.4),
    "writing the cache": ("cache/tokens/*/.*.partial", 0.05),
    "at any time": ("run", 1.0),
}


def fit(folder, flags):
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    places = ["--out", folder / "run", "--data.cache_dir", folder / "cache"]
    partco("fit", "--config", "cub.yaml", *flags, *places, "--ckpt_path", "last")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    kills, draw = parser.parse_args().kills, random.Random(0)
    context = get_context("forkserver")  # so that torch is imported once
    context.set_forkserver_preload(["partco_lightning.cli.commands", "sklearn.manifold", "faiss"])
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        flags = small(write_vit(work / "vit"), miniatures.cub(work, each=24), epochs=5, batch=32)

        def begin(folder):
            folder.mkdir(exist_ok=True)
            process = context.Process(target=fit, args=(folder, flags))
            process.start()
            return process

        def run_to_end(folder):
            process, began = begin(folder), time.monotonic()
            process.join()
            assert process.exitcode == 0, (folder / "log").read_text()
            return time.monotonic() - began

        whole = work / "whole"
        seconds, done = run_to_end(whole), 0
        while done < kills:
            moment, folder = list(MOMENTS)[done % 3], Path(tempfile.mkdtemp(dir=work))
            pattern, share = MOMENTS[moment]
            process, delay = begin(folder), draw.uniform(0, share * seconds)
            time.sleep(delay)
            while process.is_alive() and not any(folder.glob(pattern)):
                time.sleep(0.0005)
            process.kill()
            process.join()
            if process.exitcode != -signal.SIGKILL:
                continue  # it finished first
            saved = checkpoint(folder / "run")["epoch"] if any(folder.glob("run/*.ckpt")) else None
            run_to_end(folder)
            ours, unbroken = (checkpoint(f / "run")["state_dict"] for f in (folder, whole))
            assert same_weights(ours, unbroken)
            assert rows(folder / "run") == rows(whole / "run")
            done += 1
            print(f"Killed {moment}, after {delay:.2f} s, saved epoch {saved}: same weights.")


if __name__ == "__main__":
    main()
