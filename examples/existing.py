"""Stands for the code that you already have: a SimGCD model and its loader, with no PartCo in it.

The images are synthetic and the ViT is small and untrained, so each example runs in seconds.
"""

import timm
import torch
import torch.nn.functional as F
from lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader, Dataset

CLASSES, KNOWN = 6, 3


class Patterns(Dataset):
    """A class is a pattern of colours in the middle of a grey image."""

    def __init__(self, size=32, count=96):
        generator = torch.Generator().manual_seed(0)
        patterns = 2 * torch.randn(CLASSES, 3, 2, 2, generator=generator) + 1
        self.classes = torch.arange(count) % CLASSES
        coarse = F.pad(patterns[self.classes], (1, 1, 1, 1))
        coarse = coarse + 0.2 * torch.randn(coarse.shape, generator=generator)
        self.images = F.interpolate(coarse, size)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        views = [self.images[index] + 0.1 * torch.randn_like(self.images[index]) for _ in range(2)]
        is_labelled = self.classes[index] < KNOWN and index < len(self) // 2
        return views, self.classes[index], index, torch.tensor([is_labelled])


def make_loader(size=32, batch_size=32):
    return DataLoader(Patterns(size), batch_size, shuffle=True, drop_last=True)


def make_vit():
    vit = timm.create_model(
        "vit_tiny_patch16_224", img_size=32, patch_size=4, embed_dim=48, depth=3, num_classes=0
    )
    vit.requires_grad_(False)
    vit.blocks[-1].requires_grad_(True)
    return vit


class Head(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(dim, 128), nn.GELU(), nn.Linear(128, 32))
        self.prototypes = nn.Linear(dim, CLASSES, bias=False)

    def forward(self, features):
        logits = F.normalize(features) @ F.normalize(self.prototypes.weight).T
        return F.normalize(self.mlp(features)), logits


def contrast(z, classes, temperature):
    others = ~torch.eye(len(z), dtype=torch.bool, device=z.device)
    log_p = (z @ z.T / temperature).masked_fill(~others, -1e4).log_softmax(dim=1)
    positive = (classes[:, None] == classes) & others
    return -((log_p * positive).sum(dim=1) / positive.sum(dim=1)).sum() / max(len(z), 1)


def simgcd_loss(z, logits, labels, is_labelled):
    labels, known = labels.repeat(2), is_labelled.flatten().repeat(2)
    images = torch.arange(len(z) // 2, device=z.device).repeat(2)
    teacher = (logits.detach() / 0.04).softmax(dim=1).roll(len(z) // 2, dims=0)
    mean = (logits / 0.1).softmax(dim=1).mean(dim=0)
    unsupervised = contrast(z, images, 1.0) + F.cross_entropy(logits / 0.1, teacher)
    right = F.cross_entropy(logits[known] / 0.1, labels[known], reduction="sum")
    supervised = contrast(z[known], labels[known], 0.07) + right / known.sum().clamp_min(1)
    return 0.65 * (unsupervised + 2 * (mean * mean.log()).sum()) + 0.35 * supervised


class SimGCD(LightningModule):
    def __init__(self, backbone=None, dim=48):
        super().__init__()
        self.backbone, self.head = make_vit() if backbone is None else backbone, Head(dim)

    def forward(self, images):
        return self.head(self.backbone(images))

    def training_step(self, batch, _):
        views, labels, _, is_labelled = batch
        return simgcd_loss(*self(torch.cat(views)), labels, is_labelled)

    def configure_optimizers(self):
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimiser = torch.optim.SGD(trained, lr=0.05, momentum=0.9)
        return [optimiser], [torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 4)]
