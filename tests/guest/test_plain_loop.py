"""PartCo in loops shaped like those of SimGCD, ProtoGCD, DebGCD and SelEx."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from torch import nn

from partco_lightning import PartCo, PartCoError, PartCoWarning
from tests.guest.stand_ins import CLASSES, Head, ViT, host_loss, make_loader

REPOSITORIES = ["SimGCD", "ProtoGCD", "DebGCD", "SelEx"]


def make_student(like="SimGCD"):
    torch.manual_seed(0)
    return nn.Sequential(ViT(), Head(like))


def train(like, **options):
    """The host's own losses, the part losses, and the trained model."""
    student, loader = make_student(like), make_loader()
    optimiser = torch.optim.SGD(student.parameters(), lr=0.1, momentum=0.9)
    partco = PartCo(student[0], loader, **options) if options else None
    if partco:
        optimiser.add_param_group({"params": partco.parameters()})
    own, parts = [], []
    for batch in loader:
        views, labels, _, is_labelled = batch
        output = student(torch.cat(views))
        loss = host_loss(output, labels, is_labelled)
        own.append(loss.item())
        if partco:
            parts.append(partco(batch, None if like == "SelEx" else output[1], progress=0.5))
            loss = loss + parts[-1]
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    if partco:
        partco.end_epoch()
    return own, parts, student


def first_loss(like="SimGCD", logits=lambda output: output, batch_size=16, **options):
    student, loader = make_student(like), make_loader(batch_size=batch_size)
    partco, batch = PartCo(student[0], loader, recipe="paper", **options), next(iter(loader))
    return partco(batch, logits(student(torch.cat(batch[0])))).item()


@pytest.mark.parametrize("like", REPOSITORIES)
def test_weight_zero_changes_no_loss_and_weight_one_reaches_the_backbone(like):
    alone, _, untouched = train(like)
    assert train(like, weight=0)[0] == alone
    _, parts, trained = train(like, weight=1)
    assert torch.stack(parts).isfinite().all()
    assert parts[0] > 0
    weights = (model[0].blocks[-1].mlp.weight for model in (untouched, trained))
    assert not torch.allclose(*weights, atol=1e-5)


@pytest.mark.parametrize("options", [{"recipe": "paper", "order": "both"}, {"order": "second"}])
def test_the_other_recipes_and_orders_run(options):
    _, parts, _ = train("SimGCD", **options)
    assert torch.stack(parts).isfinite().all()
    assert parts[0] != train("SimGCD", weight=1)[1][0]


def test_one_line_says_what_was_attached(capsys):
    train("SimGCD", weight=1)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "PartCo" in line]
    for fact in ("8x8 patches of width 32 from ViT", "first view (16 images)", "of 6 classes"):
        assert fact in line


def test_saved_state_gives_the_same_next_loss():
    student, loader = make_student(), make_loader()
    partco, batch = PartCo(student[0], loader), next(iter(loader))
    partco(batch, student(torch.cat(batch[0])))
    saved = io.BytesIO()
    torch.save(partco.state_dict(), saved)
    expected = partco(batch, student(torch.cat(batch[0])))
    partco.close()
    torch.manual_seed(1)
    resumed = PartCo(student[0])
    resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    assert resumed(batch, student(torch.cat(batch[0]))) == expected


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"recipe": "anchor"}),
        ({"recipe": "anchor"}, {}),
        ({}, {"recipe": "paper"}),
        ({}, {"dim": 16}),
    ],
)
def test_the_state_of_other_settings_is_refused(before, after):
    saved = PartCo(make_student()[0], **before).state_dict()
    with pytest.raises(PartCoError, match="settings that the run began with") as refusal:
        PartCo(make_student()[0], **after).load_state_dict(saved)
    assert isinstance(refusal.value, RuntimeError)


@pytest.mark.parametrize("like", ["ProtoGCD", "DebGCD"])
@pytest.mark.parametrize("reader", [1, -2, lambda output: output[1]])
def test_an_index_or_a_function_finds_the_logits(like, reader):
    reader = -3 if (like, reader) == ("DebGCD", -2) else reader
    assert first_loss(like, read_logits=reader) == first_loss(like, lambda output: output[1])


@pytest.mark.parametrize(
    ("batch_size", "fault"), [(16, r"are \(6, 32\), but"), (CLASSES // 2, "rows of length 1")]
)
def test_prototypes_are_not_taken_for_logits_even_where_their_shape_fits(batch_size, fault):
    with pytest.raises(PartCoError, match=f"{fault}.*read_logits=1"):
        first_loss("ProtoGCD", batch_size=batch_size)


def test_a_head_with_several_tables_of_logits_is_asked_which():
    with pytest.warns(PartCoWarning, match="took the last.*read_logits=1 or"):
        first_loss("DebGCD")


def test_logits_after_a_temperature_are_named():
    with pytest.warns(PartCoWarning, match="expects cosines"):
        first_loss(logits=lambda output: output[1] / 0.1)


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        (lambda output: output[1].softmax(dim=1), {}, "probabilities"),
        (lambda output: output[1][:, :2], {}, "too few classes for the label 2"),
        (lambda output: {"z": output[0][0], "scores": output[1]}, {}, "read_logits='scores'"),
        (lambda output: output, {"read_logits": 5}, "read_logits is 5"),
        (lambda output: output[1], {"read_logits": 1}, "Leave read_logits out"),
    ],
)
def test_what_is_no_logits_is_refused(logits, options, message):
    with pytest.raises(PartCoError, match=message):
        first_loss(logits=logits, **options)


def test_data_parallel_on_one_device_changes_nothing():
    student, loader = make_student(), make_loader()
    student[0] = nn.DataParallel(student[0], device_ids=[0])
    student[0].device_ids = []  # as on a machine without a GPU
    student.cpu()
    partco, batch = PartCo(student[0], loader, recipe="paper"), next(iter(loader))
    assert partco(batch, student(torch.cat(batch[0]))).item() == first_loss()


def test_data_parallels_replicas_are_refused_with_the_remedy():
    vit = ViT()
    PartCo(vit)
    replica = copy.copy(vit.cut)  # shares its hooks, as DataParallel's do
    with pytest.raises(PartCoError, match="DistributedDataParallel"):
        replica(torch.randn(2, 3, 32, 32))


def test_the_plug_in_imports_nothing_that_it_does_not_use():
    program = """
import sys, numpy, torch
before = set(sys.modules)
from partco_lightning import PartCo, PartCoLoss, WholeFirstView
print(*{name.partition(".")[0] for name in set(sys.modules) - before})
"""
    imported = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    others = {"lightning", "pytorch_lightning", "timm", "faiss", "scipy", "sklearn", "PIL", "yaml"}
    assert "partco_lightning" in imported
    assert not imported & others


def test_without_faiss_torch_finds_the_parts_unless_faiss_was_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    assert first_loss() == first_loss(kmeans="torch")
    with pytest.raises(PartCoError, match="not installed"):
        first_loss(kmeans="faiss")


def test_the_backbones_features_are_not_taken_for_logits():
    student, loader = make_student(), make_loader()
    partco, batch = PartCo(student[0], loader), next(iter(loader))
    with pytest.raises(PartCoError, match="so they are features"):
        partco(batch, student[0](torch.cat(batch[0])))


def test_an_epochs_number_and_a_head_without_an_optimiser_are_named():
    student, loader = make_student(), make_loader()
    partco, batch = PartCo(student[0], loader), next(iter(loader))
    with pytest.warns(PartCoWarning, match="epoch / epochs"):
        partco(batch, student(torch.cat(batch[0])), progress=3)
    with pytest.warns(PartCoWarning, match="head has not changed"):
        partco.end_epoch()
