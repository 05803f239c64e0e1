"""A plain loop in the shape of SimGCD's, with its own timm ViT and loader, and with `PartCo`.

Without the cache its batch is ready in memory. With it, a step includes reading the batch.
"""

from pathlib import Path

import torch
from common import DEVICE
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from partco_lightning import PartCo, WholeFirstView, cache_tokens
from partco_lightning.backbones import Backbone
from partco_lightning.methods.heads import Projector, Prototypes
from steps.workload import (
    CLASSES,
    IMAGES,
    SIZE,
    autocast,
    descend,
    median_seconds,
    quarter_maps,
    sgd,
    simgcd_loss,
)


class Photos(torch.utils.data.Dataset):
    def __init__(self, folder: Path, mean: tuple, std: tuple) -> None:
        self.files = sorted(folder.rglob("*.jpg"))[:IMAGES]
        crop = [transforms.Resize(256), transforms.RandomCrop(SIZE), transforms.ToTensor()]
        self.views = WholeFirstView(transforms.Compose([*crop, transforms.Normalize(mean, std)]))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int):
        return self.views(Image.open(self.files[row])), row % 32, row, True


def foreign_step(backbone: str, photos: Path, precision: str, cached: bool) -> float:
    ours = Backbone(backbone)
    vit, projector, prototypes = ours.vit, Projector(ours.dim), Prototypes(ours.dim, CLASSES)
    vit.to(DEVICE)
    loader = DataLoader(Photos(photos, ours.mean, ours.std), IMAGES, shuffle=True)
    with autocast(precision):
        batches = cache_tokens(vit, loader, draws=1) if cached else list(loader)
    partco = PartCo(vit, maps=quarter_maps(IMAGES, SIZE // ours.patch_size))
    optimiser = sgd(vit, projector, prototypes, partco)

    def step() -> None:
        (batch,) = batches
        views, labels, _, _ = batch
        with autocast(precision):
            features = vit(torch.cat(views).to(DEVICE))
            z, logits = projector(features), prototypes(features)
            part_loss = partco(batch, logits)
        descend(optimiser, simgcd_loss(z, logits, labels.to(DEVICE)) + part_loss)

    return median_seconds(step, repeats=20 if cached else 2)
