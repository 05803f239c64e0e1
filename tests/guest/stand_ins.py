"""Models and datasets in the shapes that GCD repositories have. They need torch and NumPy alone."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

SIZE, PATCH, GRID, DIM, CLASSES, KNOWN = 32, 4, 8, 32, 6, 3


class Block(nn.Module):
    def __init__(self, tokens_first):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(DIM), nn.LayerNorm(DIM)
        self.attn = nn.MultiheadAttention(DIM, 2, batch_first=not tokens_first)
        self.mlp = nn.Linear(DIM, DIM)

    def forward(self, x, gain=0.0):
        normed = self.norm1(x)
        x = x + self.attn(normed, normed, normed)[0]
        return x + gain * self.mlp(self.norm2(x))


class ViT(nn.Module):
    """DINO's shape. It keeps the true final patch tokens of its last pass in `patches`."""

    tokens_first = False

    def __init__(self):
        super().__init__()
        self.cut = nn.Conv2d(3, DIM, PATCH, PATCH)
        self.cls_token = nn.Parameter(torch.randn(1, 1, DIM))
        self.positions = nn.Parameter(0.1 * torch.randn(1, GRID * GRID, DIM))
        self.before = nn.Identity()
        self.blocks = nn.ModuleList(Block(self.tokens_first) for _ in range(3))
        self.norm = nn.LayerNorm(DIM)
        self.requires_grad_(False)
        self.blocks[-1].requires_grad_(True)

    def embed(self, pixels):
        patches = self.cut(pixels).flatten(2).transpose(1, 2) + self.positions
        return torch.cat([self.cls_token.expand(len(pixels), -1, -1), patches], dim=1)

    def through_blocks(self, x):
        for block in self.blocks:
            x = block(x, gain=1.0)
        return x

    def forward(self, pixels):
        x = self.norm(self.through_blocks(self.embed(pixels)))
        self.patches = x[:, 1:].detach()
        return x[:, 0]


class Clip(ViT):
    """OpenAI's: a norm first, blocks on (tokens, images, dim), and a norm on the class token."""

    tokens_first = True

    def __init__(self):
        super().__init__()
        self.before = nn.LayerNorm(DIM).requires_grad_(False)
        self.before.weight.uniform_(0, 2)

    def forward(self, pixels):
        x = self.through_blocks(self.before(self.embed(pixels)).transpose(0, 1)).transpose(0, 1)
        self.patches = x[:, 1:].detach()
        return self.norm(x[:, 0])


class OpenClip(Clip):
    """The same, with its last norm on all tokens."""

    def forward(self, pixels):
        x = self.through_blocks(self.before(self.embed(pixels)).transpose(0, 1)).transpose(0, 1)
        x = self.norm(x.contiguous())
        self.patches = x[:, 1:].detach()
        return x[:, 0]


class RegistersBehind(ViT):
    def forward(self, pixels):
        x = self.embed(pixels)
        x = self.norm(self.through_blocks(torch.cat([x, torch.ones_like(x[:, :4])], dim=1)))
        self.patches = x[:, 1:-4].detach()
        return x[:, 0]


class Head(nn.Module):
    """Returns what the head of the repository of that name returns."""

    def __init__(self, like="SimGCD"):
        super().__init__()
        self.like = like
        self.project, self.doubt = nn.Linear(DIM, 16), nn.Linear(DIM, 2 * KNOWN)
        self.prototypes, self.second = (nn.Linear(DIM, CLASSES, bias=False) for _ in range(2))

    def forward(self, features):
        projected, unit = self.project(features), F.normalize(features)
        prototypes = F.normalize(self.prototypes.weight)
        logits = unit @ prototypes.T
        return {
            "SimGCD": (projected, logits),
            "ProtoGCD": (projected, logits, prototypes),
            "DebGCD": (
                projected,
                logits,
                self.doubt(unit),
                unit @ F.normalize(self.second.weight).T,
            ),
            "SelEx": projected,
        }[self.like]


def picture(index):
    """8-bit pixels. A class is a pattern of colours, left of the middle of a dark image."""
    pattern = np.random.RandomState(index % CLASSES).randint(90, 256, (2, 2, 3))
    rng = np.random.RandomState(100 + index)
    coarse = rng.randint(10, 30, (8, 8, 3))
    coarse[1:5, 1:5] = pattern.repeat(2, axis=0).repeat(2, axis=1) + rng.randint(-15, 0, (4, 4, 3))
    return coarse.astype(np.uint8).repeat(PATCH, axis=0).repeat(PATCH, axis=1)


def sample(index):
    pixels = torch.from_numpy(picture(index)).permute(2, 0, 1) / 64 - 1
    noise = torch.randn(2, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(index))
    is_labelled = index % CLASSES < KNOWN and index < 24
    return list(pixels + 0.1 * noise), index % CLASSES, index, np.array([is_labelled])


def make_loader(count=48, batch_size=16):
    return torch.utils.data.DataLoader([sample(index) for index in range(count)], batch_size)


def host_loss(output, labels, is_labelled):
    """Any loss of the host's own will do."""
    if isinstance(output, torch.Tensor):
        first, second = F.normalize(output).chunk(2)
        return F.cross_entropy(first @ second.T, torch.arange(len(first)))
    known = is_labelled.flatten().repeat(2)
    right = F.cross_entropy(output[1][known] / 0.1, labels.repeat(2)[known], reduction="sum")
    return right / len(known) + output[0].square().mean()
