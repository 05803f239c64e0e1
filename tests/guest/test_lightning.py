"""The callback and the mixin, under each Lightning that is installed."""

from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from partco_lightning import PartCo, PartCoLoss
from tests.guest.stand_ins import Head, ViT, host_loss, make_loader


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def pl(request):
    if find_spec(request.param.partition(".")[0]) is None:
        pytest.skip(f"needs {request.param}")
    return import_module(request.param)


def make_host(pl, mixin=False):
    class Host(*[PartCoLoss] * mixin, pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = ViT(), Head("ProtoGCD")
            if mixin:
                self.attach_partco(self.backbone, recipe="paper", read_logits=1)

        def training_step(self, batch, _):
            output = self.head(self.backbone(torch.cat(batch[0])))
            loss = host_loss(output, batch[1], batch[3])
            return loss + self.partco_loss(batch, output) if mixin else loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    torch.manual_seed(0)
    return Host()


def make_callback():
    from partco_lightning import PartCoCallback

    return PartCoCallback("backbone", "head", recipe="paper", read_logits=1)


def fit(pl, host, callbacks, epochs=2, ckpt_path=None):
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = {"accelerator": "cpu", "max_epochs": epochs, **dict.fromkeys(off, False)}
    trainer = pl.Trainer(callbacks=callbacks, **options)
    trainer.fit(host, make_loader(), ckpt_path=ckpt_path)
    return trainer


def by_plain_loop():
    torch.manual_seed(0)
    student, loader = nn.Sequential(ViT(), Head("ProtoGCD")), make_loader()
    partco = PartCo(student[0], loader, recipe="paper")
    optimiser = torch.optim.SGD([*student.parameters(), *partco.parameters()], lr=0.1, momentum=0.9)
    for batch in [*loader, *loader]:
        output = student(torch.cat(batch[0]))
        optimiser.zero_grad()
        (host_loss(output, batch[1], batch[3]) + partco(batch, output[1])).backward()
        optimiser.step()
    return student[0]


def same_weights(first, second):
    vectors = (nn.utils.parameters_to_vector(each.parameters()) for each in (first, second))
    return torch.allclose(*vectors, atol=1e-5)


@pytest.mark.parametrize("mixin", [False, True])
def test_it_trains_as_a_plain_loop_does(pl, mixin):
    host = make_host(pl, mixin)
    trainer = fit(pl, host, [] if mixin else [make_callback()])
    assert same_weights(host.backbone, by_plain_loop())
    assert "part_loss" in trainer.callback_metrics
    assert not any(name.startswith("part_loss") for name in trainer.progress_bar_metrics)


def test_the_callback_resumes(pl, tmp_path):
    fit(pl, make_host(pl), [make_callback()], epochs=1).save_checkpoint(tmp_path / "half.ckpt")
    host = make_host(pl)
    fit(pl, host, [make_callback()], ckpt_path=str(tmp_path / "half.ckpt"))
    assert same_weights(host.backbone, by_plain_loop())


def test_one_callback_attaches_afresh_to_each_module_in_turn(pl, monkeypatch):
    callback = make_callback()
    # A freed module's address is often the next one's.
    monkeypatch.setattr("partco_lightning.plugin.callback.id", lambda _: 1, raising=False)
    for _ in range(2):
        host = make_host(pl)
        fit(pl, host, [callback])
        assert same_weights(host.backbone, by_plain_loop())
