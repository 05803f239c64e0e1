"""Trains and saves the weights: ranks.py LAYOUT VIT CUB

`nccl` is DDP on every GPU there is, up to two. `gloo` is two ranks that share the first.
"""

import sys

import torch
from lightning import seed_everything
from lightning.pytorch.strategies import DDPStrategy

from partco_lightning import PartCoCallback
from partco_lightning.methods import Tuned
from tests.support.making import make_data, make_trainer


def main(layout, vit, cub):
    options = {}
    if layout == "nccl":
        options = {"strategy": "ddp", "devices": min(2, torch.cuda.device_count())}
    if layout == "gloo":
        shared = [torch.device("cuda", 0)] * 2
        strategy = DDPStrategy(parallel_devices=shared, process_group_backend="gloo")
        options = {"strategy": strategy, "devices": "auto"}
    seed_everything(0)
    host = Tuned(backbone=vit)
    parts = PartCoCallback("backbone", "prototypes")
    trainer = make_trainer(parts, accelerator="cuda", **options)
    trainer.fit(host, datamodule=make_data(cub, "cub", cache_dir="cache"))
    assert layout != "gloo" or trainer.world_size == 2
    if trainer.is_global_zero:
        torch.save(torch.nn.utils.parameters_to_vector(host.parameters()).cpu(), f"{layout}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
