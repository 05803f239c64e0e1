"""Times `partco fit` from cold caches, at the size of CUB, on generated JPEGs.

    python benchmarks/whole_run.py [--images 5994] [--backbone random-base] [-- FLAGS]

It prints when each stage of the run began, and then the whole time, from the start of Python.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import backbone_named, machine_name, write_photos

STAGES = (
    r"Checking images|Caching tokens \(\w+\)|Part maps|Loading tokens|Epoch \d*00\b|Epoch [01]\b"
)
STAGES += r"|`Trainer.fit` stopped|Results are in"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=5994)
    parser.add_argument("--backbone", default="random-base")
    parser.add_argument("flags", nargs="*", help="for partco fit, such as --trainer.max_epochs 2")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work, labelled = Path(folder), options.images // 4
        write_photos(work / "photos", labelled, options.images - labelled, 200)
        flags = ["--config", "cub.yaml", "--data.dataset", "folder", "--model.num_classes", "200"]
        flags += ["--model.backbone", backbone_named(options.backbone, work)]
        flags += ["--data.root", work / "photos", "--data.cache_dir", work / "cache"]
        command = [sys.executable, "-u", "-m", "partco_lightning", "fit", *flags, *options.flags]
        start, seen, line = time.perf_counter(), set(), ""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen([*command, "--out", work / "run"], **pipes) as run:
            for line in run.stdout:
                if (stage := re.search(STAGES, line)) and stage[0] not in seen:
                    seen.add(stage[0])
                    print(f"{time.perf_counter() - start:7.1f} s  {stage[0]}", flush=True)
        if run.returncode:
            sys.exit(f"The run failed: {line}")
        print(f"{time.perf_counter() - start:7.1f} s  in all, on {machine_name()}")


if __name__ == "__main__":
    main()
