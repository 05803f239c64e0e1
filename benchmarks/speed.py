"""Times one PartCo-SimGCD step of 128 images: the published way, our two paths, and the floor.

    python benchmarks/speed.py --json speed.json

Our paths run inside a Trainer, so a step includes reading its batch and Lightning's own work.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from common import DEVICE, PRECISION, backbone_named, machine_name, quiet_trainer, write_photos
from lightning import Callback

from partco_lightning import GCDDataModule, PartCoCallback
from partco_lightning.backbones import Backbone
from partco_lightning.data.batches import TwoViews
from partco_lightning.methods import SimGCD, losses
from partco_lightning.methods.heads import Projector, Prototypes
from partco_lightning.parts import recipes
from partco_lightning.parts.heads import ReleaseHead
from partco_lightning.parts.stored import PartMaps

IMAGES, CLASSES, PARTS, SIZE = 128, 200, 4, 224
TOGETHER = (
    16 if DEVICE == "cuda" else 1
)  # steps in one timing, since a GPU's workers deliver in bursts


def quarter_maps(images: int, side: int, seed: int = 0) -> torch.Tensor:
    """Maps, (images, side, side), with a quarter of the patches in the foreground on average.

    As in photographs, the share differs between images: here from 1/8 to 3/8.
    """
    generator, patches = torch.Generator().manual_seed(seed), side * side
    counts = (patches * (1 / 8 + torch.rand(images, generator=generator) / 4)).round()
    ranks = torch.rand(images, patches, generator=generator).argsort(dim=1)
    return ((ranks % PARTS + 1) * (ranks < counts[:, None])).to(torch.uint8).view(-1, side, side)


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def median_seconds(work, repeats: int) -> float:
    seconds = []
    for _ in range(1 + repeats):
        start = now()
        work()
        seconds.append(now() - start)
    return statistics.median(seconds[1:])


def baseline(backbone: str, repeats: int) -> float:
    """Float32, whole forward passes, the first view twice, and the part head on every patch.

    Its batch is ready in memory, and its losses are our vectorised ones, which flatters it.
    """
    ours = Backbone(backbone)
    vit, side = ours.vit, SIZE // ours.patch_size
    projector, prototypes = Projector(ours.dim), Prototypes(ours.dim, CLASSES)
    head = ReleaseHead(ours.dim, 128)
    model = torch.nn.ModuleList([vit, projector, prototypes, head]).to(DEVICE)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.SGD(trained, lr=0.01, momentum=0.9, weight_decay=5e-5)
    pixels = torch.randn(2 * IMAGES, 3, SIZE, SIZE, device=DEVICE)
    labels = torch.arange(IMAGES, device=DEVICE) % 32
    members = F.one_hot(quarter_maps(IMAGES, side).flatten(1).long())[..., 1:].float().to(DEVICE)

    def step() -> None:
        features = vit.forward_features(pixels)[:, 0]
        z, logits, both = projector(features), prototypes(features), labels.repeat(2)
        loss = 0.65 * (
            losses.info_nce(z @ z.T)
            + losses.distillation(logits, 0.04)
            + losses.entropy_gap(logits)
        ) + 0.35 * (
            losses.supervised_contrastive(z @ z.T, both) + losses.cross_entropy(logits, both)
        )
        patches = vit.forward_features(pixels[:IMAGES])[:, ours.num_prefix_tokens :]
        x = F.dropout(head.norm(patches), 0.1)
        parts = F.normalize(members.mT @ F.normalize(head.linear(x) + head.mlp(x), dim=-1), dim=-1)
        targets = recipes.choose_targets("release", labels, logits[:IMAGES].detach(), 1.0)
        loss = loss + recipes.part_loss("release", parts, members.sum(dim=1) > 0, targets, True)[0]
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    return median_seconds(step, repeats)


class HardestBatches(GCDDataModule):
    """Every batch holds 128 distinct labelled images, so each enters the part loss."""

    def build_parts(self, request):
        side = SIZE // request.backbone.patch_size
        self.drawn = [quarter_maps(IMAGES, side, seed) for seed in range(256)]
        return PartMaps(torch.zeros(len(self.table()), 2, side, side).byte(), (PARTS, PARTS))

    def on_before_batch_transfer(self, batch, _):
        """Real batches differ in their shapes, and libraries are slower on one that is new."""
        maps = self.drawn[self.trainer.global_step % len(self.drawn)]
        return replace(batch, part_maps=maps[:, None].expand(-1, 2, -1, -1))

    def train_dataloader(self):
        loader = super().train_dataloader()
        rows = (self.table().labels >= 0).nonzero()[0].tolist()
        requests = [loader.sampler.draw(0, step)._replace(rows=rows) for step in range(1000)]
        views = sorted(
            {view for request in requests[:1] for some in request.views for view in some}
        )
        batches = TwoViews(self.feed().reader(views), self.table().labels, self.parts.maps)
        return self.feed().loader(batches, requests)


class Clock(Callback):
    def __init__(self) -> None:
        self.ends = []

    def on_train_batch_end(self, trainer, *_) -> None:
        if trainer.global_step % TOGETHER == 0:
            self.ends.append(now() / TOGETHER)


def our_step(backbone, work: Path, precision, crops, steps, callbacks=()) -> float:
    """The median step after the first quarter of a run, in which the unsupervised term is off."""
    data = HardestBatches("folder", work / "photos", cache_dir=work / "cache", cached_views=crops)
    clock = Clock()
    partco = PartCoCallback("backbone", "prototypes")
    quiet_trainer(partco, clock, *callbacks, precision=precision, max_steps=steps * TOGETHER).fit(
        SimGCD(backbone=backbone, num_classes=CLASSES, lr=0.01), datamodule=data
    )
    return float(torch.tensor(clock.ends, dtype=torch.float64)[steps // 4 :].diff().quantile(0.5))


def necessary_flops(backbone: Backbone) -> float:
    """Multiplications and additions in the matrix products that a cached step cannot avoid.

    A product costs three times its forward pass, or twice where its input needs no gradient.
    """
    block, d = backbone.vit.blocks[-1], backbone.dim
    patches = (SIZE // backbone.patch_size) ** 2
    tokens, chosen, views = patches + backbone.num_prefix_tokens, IMAGES * patches / 4, 2 * IMAGES
    after_attention = 3 * (d * d + block.mlp.fc1.weight.numel() + block.mlp.fc2.weight.numel())
    class_token = (2 + 3 + 3) * d * d + 2 * 2 * block.attn.num_heads * tokens * d + after_attention
    host_heads = 3 * (d * 2048 + 2048 * 2048 + 2048 * 256 + d * CLASSES + views * 256)
    keys_and_values = 2 * 2 * d * d
    patch = 2 * d * d + 3 * 2 * tokens * d + after_attention
    part_head = 3 * (d * 128 + d * 512 + 512 * 128)
    return 2 * (
        views * (class_token + host_heads)
        + IMAGES * tokens * keys_and_values
        + chosen * (patch + part_head)
    )


def multiply_rate(dtype: torch.dtype) -> float:
    """The machine's best rate on a large square product, in operations a second."""
    side = 8192 if DEVICE == "cuda" else 2048
    a, b = torch.randn(2, side, side, device=DEVICE).to(dtype)
    return 2 * side**3 / min(median_seconds(lambda: a @ b, 5) for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backbone", default="facebook/dinov2-small", help="or random-base")
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    options = parser.parse_args()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the command does, and for all paths
    best, dtype = PRECISION, torch.float32 if PRECISION == "32-true" else torch.bfloat16
    figures = {"machine": machine_name(), "backbone": options.backbone, "precision": best}

    def note(name: str, value: float) -> None:
        figures[name] = value
        print(f"{name:24}{value:12.4f}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        backbone = backbone_named(options.backbone, work)
        note("baseline_s", baseline(backbone, repeats=3))
        write_photos(work / "photos", IMAGES, 1, 64)
        for name, crops, steps in (("streaming", 0, 5), ("cached", 2, 40)):
            note(f"{name}_s", our_step(backbone, work, best, crops, steps))
            same = figures[f"{name}_s"] if best == "32-true" else None
            note(
                f"{name}_float32_s",
                same or our_step(backbone, work, "32-true", crops, steps),
            )
        flops, rate = necessary_flops(Backbone(backbone)), multiply_rate(dtype)
    note("necessary_gflop", flops / 1e9)
    note("multiply_gflops", rate / 1e9)
    note("floor_s", flops / rate)
    note("cached_speedup", figures["baseline_s"] / figures["cached_s"])
    note("streaming_speedup", figures["baseline_s"] / figures["streaming_s"])
    note("cached_over_floor", figures["cached_s"] / figures["floor_s"])
    if options.json:
        options.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
