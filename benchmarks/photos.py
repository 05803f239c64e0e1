"""Scores `partco discover` on a folder with one sub-folder per true class.

    python benchmarks/photos.py CLASS_FOLDERS [--long-tail] [--given] [--epochs 0]

Half the images of every second class are labelled. The rest get names that hide their class.
"""

import argparse
import csv
import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

from partco_lightning import discover, gcd_accuracy


def arrange(source: Path, photos: Path, long_tail: bool) -> tuple[dict[str, int], int]:
    """Each hidden file's class, with the known ones first, and the number of classes."""
    classes, truth = sorted(path for path in source.iterdir() if path.is_dir()), {}
    ranks = np.argsort(np.random.RandomState(0).permutation(len(classes)))
    number = {folder: at for at, folder in enumerate([*classes[::2], *classes[1::2]])}
    for at, folder in enumerate(classes):
        files = sorted(folder.iterdir())
        if long_tail:
            files = files[: round(30 * (4 / 30) ** (ranks[at] / (len(classes) - 1)))]
        for index, file in enumerate(files):
            home = folder.name if at % 2 == 0 and index % 2 == 0 else "unlabelled"
            path = f"{home}/{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}{file.suffix}"
            (photos / home).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, photos / path)
            truth[path] = number[folder]
    return truth, len(classes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("source", type=Path)
    add("--long-tail", action="store_true", help="keep from 30 images of a class down to 4")
    add("--given", action="store_true", help="give the true number of classes")
    add("--epochs", type=int)
    add("--seeds", type=int, nargs="+", default=[0])
    add("--backbone", default="facebook/dinov2-small")
    add("--cache-dir")
    add("--out", type=Path, help="keep the runs in this folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        photos = Path(folder, "photos")
        truth, count = arrange(options.source, photos, options.long_tail)
        for seed in options.seeds:
            settings = {
                name: getattr(options, name) for name in ("epochs", "backbone", "cache_dir")
            }
            out = (options.out or Path(folder)) / f"seed{seed}"
            discover(
                photos, out, num_classes=count if options.given else None, seed=seed, **settings
            )
            with (out / "predictions.csv").open(encoding="utf-8") as file:
                pairs = [(int(row["cluster"]), truth[row["path"]]) for row in csv.DictReader(file)]
            scores = gcd_accuracy(*torch.tensor(pairs).T, old_classes=range((count + 1) // 2))
            found = json.loads((out / "metrics.json").read_text())["num_classes"]
            figures = ", ".join(f"{name} {score:.1f}" for name, score in scores.items())
            print(f"Seed {seed}: {figures}; {found} classes found, of {count}", flush=True)


if __name__ == "__main__":
    main()
