"""The callback on a stranger's model and loader."""

import copy

import pytest
import torch
from lightning import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from examples.existing import Patterns, SimGCD, make_loader, simgcd_loss
from partco_lightning import PartCo, PartCoCallback, PartCoError, PartCoLoss, PartCoWarning
from tests.support.commands import finish, start
from tests.support.making import make_data, make_trainer, same_weights


def train(make=SimGCD, loader=make_loader, callbacks=(), ckpt_path=None, **options):
    seed_everything(0, verbose=False)
    model, trainer = make(), make_trainer(*callbacks, **options)
    trainer.fit(model, loader(), ckpt_path=ckpt_path)
    return model


def partco(**options):
    return PartCoCallback(**{"backbone": "backbone", "logits": "head", **options})


def weights(*args, **options):
    return train(*args, **options).state_dict()


def test_weight_zero_leaves_no_trace_and_weight_one_trains_the_backbone():
    alone, random_state = weights(), torch.get_rng_state()
    assert same_weights(alone, weights(callbacks=[partco(weight=0)]))
    model = train(callbacks=[partco()])
    assert torch.equal(random_state, torch.get_rng_state())
    name = "backbone.blocks.2.mlp.fc1.weight"
    assert not torch.equal(alone[name], model.state_dict()[name])
    assert "training_step" not in vars(model)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_checkpoints_load_strictly_into_the_host_without_our_package(tmp_path):
    during = ModelCheckpoint(tmp_path, filename="during")
    model = train(callbacks=[partco(), during], enable_checkpointing=True)
    model.trainer.save_checkpoint("after.ckpt")
    program = """
import sys, torch
sys.modules["partco_lightning"] = None
from examples.existing import SimGCD
for name in ("during.ckpt", "after.ckpt"):
    print(SimGCD().load_state_dict(torch.load(name, weights_only=True)["state_dict"], strict=True))
"""
    assert finish(start("-c", program)).count("All keys matched") == 2


class StopAfter(Callback):
    def __init__(self, epochs):
        self.epochs = epochs

    def on_train_epoch_end(self, trainer, _):
        trainer.should_stop = trainer.current_epoch + 1 == self.epochs


class Mixed(PartCoLoss, SimGCD):
    def __init__(self):
        super().__init__()
        self.attach_partco(self.backbone)

    def training_step(self, batch, _):
        z, logits = self(torch.cat(batch[0]))
        return simgcd_loss(z, logits, batch[1], batch[3]) + self.partco_loss(batch, logits)


def fixed_loader():
    images = Patterns()
    return torch.utils.data.DataLoader([images[row] for row in range(len(images))], 32)


@pytest.mark.parametrize("mixin", [False, True])
def test_a_run_stopped_halfway_resumes_to_the_same_weights(mixin):
    def run(*more, **options):
        callbacks = [*([] if mixin else [partco()]), *more]
        return train(Mixed if mixin else SimGCD, fixed_loader, callbacks, max_epochs=4, **options)

    run(StopAfter(2)).trainer.save_checkpoint("half.ckpt")
    assert same_weights(run().state_dict(), run(ckpt_path="half.ckpt").state_dict())


def test_a_resume_with_another_recipe_is_refused():
    train(callbacks=[partco()], max_epochs=1).trainer.save_checkpoint("release.ckpt")
    with pytest.raises(PartCoError, match="settings that the run began with"):
        train(callbacks=[partco(recipe="anchor")], max_epochs=2, ckpt_path="release.ckpt")


def test_the_anchor_needs_no_logits_and_resumes_while_it_acts():
    def run(*more, weight=1, **options):
        anchor = PartCoCallback(backbone="backbone", recipe="anchor", weight=weight)
        return train(SimGCD, fixed_loader, [anchor, *more], max_epochs=4, **options)

    whole = run().state_dict()
    assert not same_weights(whole, run(weight=0).state_dict())
    run(StopAfter(1)).trainer.save_checkpoint("early.ckpt")
    assert same_weights(whole, run(ckpt_path="early.ckpt").state_dict())


@pytest.mark.parametrize(
    ("max_epochs", "max_steps", "length"),
    [
        (5, -1, "max_epochs=5."),
        (5, 2, "max_epochs=5."),
        (-1, 20, "max_steps=20."),
        (-1, -1, "200 epochs, since"),
    ],
)
def test_the_anchor_says_once_how_long_it_takes_the_run_to_be(
    capsys, max_epochs, max_steps, length
):
    callbacks = [partco(recipe="anchor"), StopAfter(1)]
    train(SimGCD, fixed_loader, callbacks, max_epochs=max_epochs, max_steps=max_steps)
    assert capsys.readouterr().err.count(f"fades out over the first 60% of {length}") == 1


class Gradients(Callback):
    def on_before_backward(self, trainer, module, loss):
        self.loss = loss.detach()

    def on_before_optimizer_step(self, trainer, module, optimiser):
        self.gradients = [p.grad.clone() for p in optimiser.param_groups[0]["params"]]


@pytest.mark.parametrize("recipe", ["release", "paper"])
def test_callback_mixin_and_plain_loop_agree(recipe):
    class WithRecipe(Mixed):
        def __init__(self):
            SimGCD.__init__(self)
            self.attach_partco(self.backbone, recipe=recipe)

    by_callback, by_mixin = Gradients(), Gradients()
    train(SimGCD, fixed_loader, [partco(recipe=recipe), by_callback], max_steps=1)
    train(WithRecipe, fixed_loader, [by_mixin], max_steps=1)
    seed_everything(0, verbose=False)
    model, loader = SimGCD(), fixed_loader()
    module, batch = PartCo(model.backbone, loader, recipe=recipe), next(iter(loader))
    z, logits = model(torch.cat(batch[0]))
    part_loss = module(batch, logits, progress=0)
    loss = simgcd_loss(z, logits, batch[1], batch[3]) + part_loss
    trained = [p for p in (*model.parameters(), *module.parameters()) if p.requires_grad]
    expected = (loss.detach(), list(torch.autograd.grad(loss, trained)))
    assert part_loss != 0
    for seen in (by_callback, by_mixin):
        torch.testing.assert_close((seen.loss, seen.gradients), expected, rtol=0, atol=1e-6)


class ReturnsDict(SimGCD):
    def training_step(self, batch, index):
        return {"loss": super().training_step(batch, index), "other": 1}


class TwoCalls(SimGCD):
    def training_step(self, batch, _):
        second = self.backbone(batch[0][1])
        z, logits = self.head(torch.cat([self.backbone(batch[0][0]), second]))
        return simgcd_loss(z, logits, batch[1], batch[3])


class TwoWholeCalls(SimGCD):
    """The second view goes first, through the head as well."""

    def training_step(self, batch, _):
        second, first = self(batch[0][1]), self(batch[0][0])
        return simgcd_loss(*map(torch.cat, zip(first, second, strict=True)), batch[1], batch[3])


class Dotted(SimGCD):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(self._modules.pop("backbone"), self._modules.pop("head"))

    def forward(self, images):
        return self.net(images)


class Compiled(SimGCD):
    def __init__(self):
        super().__init__()
        self.backbone = torch.compile(self.backbone, backend="aot_eager")


class DictBatches(SimGCD):
    def training_step(self, batch, index):
        return super().training_step((batch["x"], batch["y"], None, batch["known"]), index)


def dict_loader():
    loader = make_loader()
    collate = loader.collate_fn
    loader.collate_fn = lambda rows: dict(
        zip(("x", "y", "id", "known"), collate(rows), strict=True)
    )
    return loader


@pytest.mark.parametrize(
    ("make", "loader", "options"),
    [
        (ReturnsDict, make_loader, {}),
        (TwoCalls, make_loader, {}),
        (TwoWholeCalls, make_loader, {}),
        (Dotted, make_loader, {"backbone": "net.0", "logits": "net.1"}),
        (Compiled, make_loader, {}),
        (DictBatches, dict_loader, {"read_batch": lambda b: (b["x"], b["y"], b["known"])}),
    ],
)
def test_other_ways_to_write_a_host_train_alike(make, loader, options):
    usual = train(callbacks=[partco(recipe="paper")])
    other = train(make, loader, [partco(recipe="paper", **options)])
    torch.testing.assert_close([*usual.parameters()], [*other.parameters()], rtol=0, atol=1e-4)


class Grouped(SimGCD):
    def configure_optimizers(self):
        groups = [
            {"params": self.backbone.blocks[-1].parameters(), "lr": 1e-2},
            {"params": self.head.parameters(), "lr": 1e-3},
        ]
        optimiser = torch.optim.AdamW(groups)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimiser, [lambda e: 0.9**e, lambda e: 1])
        return [optimiser], [scheduler]


@pytest.mark.parametrize(("logits", "group"), [("head", 1), (None, 0)])
def test_the_head_joins_the_classifiers_group_or_the_fastest(logits, group):
    callback = partco(logits=logits)
    groups = train(Grouped, callbacks=[callback]).trainer.optimizers[0].param_groups
    assert len(groups) == 2
    assert set(callback.partco.parameters()) <= set(groups[group]["params"])


@pytest.mark.parametrize(
    "options",
    [{"accumulate_grad_batches": 2}, {"gradient_clip_val": 0.5}, {"precision": "bf16-mixed"}],
)
def test_trainer_options(options):
    callback, untrained = partco(), partco()
    model = train(callbacks=[callback], **options)
    train(callbacks=[untrained], limit_train_batches=0)
    assert 0 < model.trainer.callback_metrics["part_loss"] < 10
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert not same_weights(callback.partco.head.state_dict(), untrained.partco.head.state_dict())


def test_true_labels_in_the_hosts_batch_are_not_read():
    def scrambled():
        rows = [
            (v, y if known else (y + i) % 6, i, known) for v, y, i, known in fixed_loader().dataset
        ]
        return torch.utils.data.DataLoader(rows, 32)

    honest = weights(SimGCD, fixed_loader, [partco(recipe="paper")])
    assert same_weights(honest, weights(SimGCD, scrambled, [partco(recipe="paper")]))


def test_maps_on_the_fly_come_from_the_untrained_tail():
    callback = partco()
    seed_everything(0, verbose=False)
    untrained = copy.deepcopy(SimGCD().backbone.blocks[-1].state_dict())
    trained = train(callbacks=[callback]).backbone.blocks[-1].state_dict()
    assert same_weights(callback.partco._mapper._frozen[0].state_dict(), untrained)
    assert not same_weights(trained, untrained)


def test_a_foreign_host_gets_pixels_and_stored_maps_from_our_datamodule(photos):
    callback, data = partco(), make_data(photos)
    trainer = make_trainer(callback, limit_val_batches=0)
    trainer.fit(SimGCD(), datamodule=data)
    assert data.parts.maps.shape == (48, 2, 8, 8)
    assert callback.partco._mapper._frozen is None
    assert trainer.callback_metrics["part_loss"] > 0


class Manual(SimGCD):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


def with_cnn():
    return SimGCD(nn.Sequential(nn.Conv2d(3, 48, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()))


def all_frozen():
    model = SimGCD()
    model.backbone.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("make", "loader", "options", "message"),
    [
        (SimGCD, make_loader, {"backbone": "encoder"}, "one of: backbone, head"),
        (with_cnn, make_loader, {}, "a CNN will not do"),
        (all_frozen, make_loader, {}, "fully frozen"),
        (DictBatches, dict_loader, {}, "read_batch="),
        (SimGCD, make_loader, {"logits": "backbone.norm"}, r"needs \(32, K\)"),
        (Manual, make_loader, {}, "PartCoLoss mixin"),
    ],
)
def test_bad_input_stops_by_the_first_step(make, loader, options, message):
    with pytest.raises(PartCoError, match=message):
        train(make, loader, [partco(**options)], max_steps=1)


def test_an_epoch_without_a_positive_pair_warns():
    def unlabelled():
        rows = [(*row[:3], torch.tensor([False])) for row in fixed_loader().dataset]
        return torch.utils.data.DataLoader(rows, 32)

    with pytest.warns(PartCoWarning, match="no positive pair"):
        train(SimGCD, unlabelled, [partco(logits=None)], max_epochs=1)


def test_the_mixin_notices_an_optimiser_without_the_head():
    class Forgetful(Mixed):
        def configure_optimizers(self):
            return torch.optim.SGD(self.head.parameters(), lr=0.1)

    with pytest.raises(PartCoError, match="No optimiser has the part head"):
        train(Forgetful)
