"""Times `Discoverer` on features of a given size, with the number of classes given.

python benchmarks/discoverer.py
"""

import argparse
import json
import statistics
import time

import numpy as np

from partco_lightning import Discoverer, gcd_accuracy


def overlapping_classes(
    images: int, dim: int, classes: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Features and their classes. Clean blobs would converge at once, and flatter the time."""
    random = np.random.default_rng(seed)
    spread = np.arange(1, dim + 1) ** -0.5  # a ViT's variance falls off like this
    centres = random.normal(size=(classes, dim)) * spread
    truth = np.arange(images) % classes
    noise = random.normal(size=(images, dim)) * spread
    return (centres[truth] + 3 * noise).astype(np.float32), truth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--dim", type=int, default=384)
    parser.add_argument("--classes", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    old_classes = np.arange(args.classes // 2)
    seconds, accuracies = [], []
    for seed in range(args.repeats):
        features, truth = overlapping_classes(args.images, args.dim, args.classes, seed)
        labelled = np.isin(truth, old_classes) & (np.arange(args.images) < args.images // 2)
        labels = np.where(labelled, truth, -1)

        start = time.perf_counter()
        found = Discoverer(num_classes=args.classes).fit(features, labels)
        seconds.append(time.perf_counter() - start)

        scores = gcd_accuracy(found.labels_[~labelled], truth[~labelled], old_classes=old_classes)
        accuracies.append(scores["all"])
    summary = {
        "median_s": statistics.median(seconds),
        "slowest_s": max(seconds),
        "all": statistics.mean(accuracies),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
