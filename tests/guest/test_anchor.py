"""The recipe `anchor`, in somebody else's loop."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

from partco_lightning import PartCo, PartCoWarning
from partco_lightning.parts.anchor import anchor_loss
from tests.guest.stand_ins import GRID, Clip, Head, RegistersBehind, ViT, host_loss, make_loader

EVERY_PATCH = GRID * GRID


def by_definition(trained, frozen, maps):
    """Of patch tokens, (images, patches, dim), and their parts, (images, patches)."""
    drifts = []
    for part in range(1, maps.max() + 1):
        showing = [image for image in range(len(maps)) if part in maps[image]]
        now, before = (
            np.array([tokens[image][maps[image] == part].mean(axis=0) for image in showing])
            for tokens in (trained, frozen)
        )
        if len(showing) < 2:
            continue
        for pair in zip(now, before):
            least = 0.1 * np.linalg.norm(pair[1])
            offsets = [mean - before.mean(axis=0) for mean in pair]
            a, b = (offset / max(np.linalg.norm(offset), least) for offset in offsets)
            drifts.append((a @ a + b @ b) / 2 - a @ b)
    return np.mean(drifts)


def disturb(vit):
    for parameter in vit.blocks[-1].parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)


def loss_of(partco, vit, batch, progress=0.0):
    vit(torch.cat(batch[0]))
    return partco(batch, progress=progress)


def own_tokens(vit, pixels):
    return vit.norm(vit.through_blocks(vit.embed(pixels)))[:, 1:].unflatten(1, (GRID, GRID))


@pytest.mark.parametrize(
    ("kind", "options"),
    [(ViT, {}), (Clip, {}), (RegistersBehind, {}), (ViT, {"patch_tokens": own_tokens})],
)
def test_it_starts_at_zero_and_then_matches_its_definition(kind, options):
    torch.manual_seed(0)
    vit, loader = kind(), make_loader()
    partco = PartCo(vit, loader, recipe="anchor", patches_per_part=EVERY_PATCH, **options)
    batch = next(iter(loader))
    assert loss_of(partco, vit, batch).item() == pytest.approx(0, abs=1e-9)
    with torch.no_grad():
        vit(batch[0][0])
    frozen = vit.patches
    maps = partco._mapper.labeller(frozen.unflatten(1, (GRID, GRID)))[:, 0].flatten(1)
    disturb(vit)
    early, later = (loss_of(partco, vit, batch, progress).item() for progress in (0, 0.45))
    drift = by_definition(vit.patches[:16].numpy(), frozen.numpy(), maps.numpy())
    assert drift > 0.01
    assert (early, later) == pytest.approx((3 * drift, 0.75 * drift), rel=1e-3)
    assert loss_of(partco, vit, batch, 0.6) == 0


def test_it_holds_the_patches_nearer_their_start_than_the_host_alone_does():
    def moved(weight):
        torch.manual_seed(0)
        student, loader = nn.Sequential(ViT(), Head()), make_loader()
        start = copy.deepcopy(student[0])
        optimiser = torch.optim.SGD(student.parameters(), lr=0.02, momentum=0.9)
        partco = PartCo(student[0], loader, recipe="anchor", weight=weight)
        optimiser.add_param_group({"params": partco.parameters()})
        for batch in [*loader] * 5:
            views, labels, _, is_labelled = batch
            output = student(torch.cat(views))
            loss = host_loss(output, labels, is_labelled) + partco(batch, output, progress=0)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        partco.end_epoch()
        for vit in (start, student[0]):
            vit(views[0])
        now, before = (vit.patches - vit.patches.mean(dim=0) for vit in (student[0], start))
        return (now - before).norm()

    assert moved(weight=1) < 0.8 * moved(weight=0)


def test_a_resumed_module_remembers_the_vit_from_before_training():
    torch.manual_seed(0)
    vit, loader = ViT(), make_loader()
    partco, batch, saved = PartCo(vit, loader, recipe="anchor"), next(iter(loader)), io.BytesIO()
    loss_of(partco, vit, batch)
    disturb(vit)
    torch.save(partco.state_dict(), saved)
    expected = loss_of(partco, vit, batch)
    partco.close()
    resumed = PartCo(vit, recipe="anchor")
    resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    assert loss_of(resumed, vit, batch) == expected > 0


def test_a_loop_that_gives_no_progress_is_told_so():
    vit, loader = ViT(), make_loader()
    partco, batch = PartCo(vit, loader, recipe="anchor"), next(iter(loader))
    vit(torch.cat(batch[0]))
    with pytest.warns(PartCoWarning, match="progress=epoch / epochs"):
        assert partco(batch) == 0


def test_a_loop_that_resumes_without_the_anchors_state_is_told_so():
    vit, loader = ViT(), make_loader()
    partco = PartCo(vit, loader, recipe="anchor")
    with pytest.warns(PartCoWarning, match=r"starts at 25% .* load the saved partco.state_dict"):
        loss_of(partco, vit, next(iter(loader)), progress=0.25)


def test_near_copies_get_no_huge_gradient():
    torch.manual_seed(0)
    frozen = torch.randn(1, 2, 8) + 1e-6 * torch.randn(3, 2, 8)
    trained = (frozen + 1e-6 * torch.randn(3, 2, 8)).requires_grad_()
    anchor_loss(trained, frozen, torch.ones(3, 2, dtype=torch.bool)).backward()
    assert trained.grad.norm() < 1e-3


@pytest.mark.parametrize("visible", [torch.zeros(0, 2), torch.zeros(3, 2), torch.eye(3, 2)])
def test_without_two_images_that_show_a_part_it_is_zero(visible):
    trained = (torch.randn(len(visible), 2, 8) * visible[..., None]).requires_grad_()
    loss = anchor_loss(trained, trained.detach().flip(2), visible.bool())
    loss.backward()
    assert loss == 0
    assert not trained.grad.any()
