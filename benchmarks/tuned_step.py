"""Times a cached step of `Tuned` on CUB's images, with each part loss and with none.

python benchmarks/tuned_step.py CUB50
"""

import argparse
from pathlib import Path

from common import PRECISION, machine_name, quiet_trainer
from steps.ours import TOGETHER, Clock

from partco_lightning import GCDDataModule, PartCoCallback
from partco_lightning.methods import Tuned

STEPS, WARM_UP = 22, 4
EPOCHS = 10_000  # so that the steps are a run's first, in which the anchor acts
WAYS = {
    "no part loss": ("none", {"weight": 0}),
    "release, on labels alone": ("none", {"unsupervised": False}),
    "anchor, with the zoom": ("object", {"recipe": "anchor"}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("--backbone", default="facebook/dinov2-small")
    parser.add_argument("--precision", default=PRECISION)
    parser.add_argument("--cache-dir", type=Path)
    options = parser.parse_args()
    print(machine_name(), options.precision)
    length = {"max_epochs": EPOCHS, "max_steps": STEPS * TOGETHER}
    for name, (zoom, part_loss) in WAYS.items():
        data = GCDDataModule("cub", options.root, cache_dir=options.cache_dir, zoom=zoom)
        clock, partco = Clock(), PartCoCallback("backbone", "prototypes", **part_loss)
        trainer = quiet_trainer(partco, clock, precision=options.precision, **length)
        trainer.fit(Tuned(backbone=options.backbone), datamodule=data)
        print(f"{name:28}{clock.median_step(WARM_UP):8.3f} s", flush=True)


if __name__ == "__main__":
    main()
