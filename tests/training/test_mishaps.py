"""Runs that go wrong, or whose files change under them."""

import shutil
import signal
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from lightning import Trainer

from partco_lightning import PartCoError, Results, discover, predict
from partco_lightning.cache.tokens import TokenCache
from partco_lightning.clustering.discoverer import Discoverer
from partco_lightning.methods import Host, SimGCD
from partco_lightning.review.collection import Collection
from tests.support.commands import checkpoint, metrics, partco, rows, small
from tests.support.making import photo, same_weights

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(count as foreground|no positive pair)"),
    pytest.mark.usefixtures("narrow_heads"),
]
FILES = {"config.yaml", "last.ckpt", "metrics.json", "predictions.csv", "embeddings.npy"}
FILES |= {"skipped.csv", "report.html", "diagnostics/attention.png", "diagnostics/k.png"}


@pytest.fixture
def own_photos(photos, tmp_path):
    return shutil.copytree(photos, tmp_path / "photos")


@pytest.fixture
def fit(vit, own_photos):
    flags = ["--config", "tuned.yaml", *small(vit, own_photos), "--model.num_classes", 6]
    return lambda *more, out="run": partco("fit", *flags, "--out", out, *more)


def at_step(monkeypatch, step, action):
    """Do `action(host)` before that step, once."""
    start, pending = Host.on_train_batch_start, [action]

    def hook(host, *args):
        if host.global_step == step and pending:
            pending.pop()(host)
        start(host, *args)

    monkeypatch.setattr(Host, "on_train_batch_start", hook)


def interrupt(_):
    raise KeyboardInterrupt


def test_a_huge_rate_stops_the_run_and_leaves_no_results(vit, cub, capsys):
    with pytest.raises(SystemExit, match="1"):
        flags = [*small(vit, cub, epochs=20), "--model.lr", 1e6, "--out", "run"]
        partco("fit", "--config", "cub.yaml", *flags)
    assert "Training diverged" in capsys.readouterr().err
    assert not Path("run/metrics.json").exists()


@pytest.mark.parametrize("step", [4, 5])  # within an epoch, and its last
def test_divergence_names_the_step_and_keeps_the_checkpoint_before(fit, monkeypatch, capsys, step):
    at_step(monkeypatch, step, lambda host: host.prototypes.weight.data.fill_(torch.nan))
    with pytest.raises(SystemExit, match="1"):
        fit("--trainer.max_epochs", 3, "--trainer.check_val_every_n_epoch", 1)
    error = capsys.readouterr().err
    assert f"not finite at step {step + 1}, in epoch 2" in error
    assert "last.ckpt is from before that" in error
    assert checkpoint("run")["global_step"] == 3
    assert all(values.isfinite().all() for values in checkpoint("run")["state_dict"].values())


def test_a_last_step_that_ruins_the_weights_is_caught_too(fit, monkeypatch, capsys):
    def ruin(host):
        host.prototypes.weight.register_hook(lambda gradient: gradient * torch.nan)

    at_step(monkeypatch, 5, ruin)
    with pytest.raises(SystemExit, match="1"):
        fit()
    assert "weights are not finite after step 6" in capsys.readouterr().err
    assert checkpoint("run")["global_step"] == 3


@pytest.mark.filterwarnings("always:The run may have collapsed")
def test_a_collapse_is_told_in_the_terminal_the_metrics_and_the_report(fit, monkeypatch, capsys):
    fit(out="sound")
    assert metrics("sound")["warnings"] == []
    assert "collapsed" not in capsys.readouterr().err + Path("sound/report.html").read_text()
    monkeypatch.setattr(SimGCD, "on_train_end", lambda host: host.prototypes.weight.data.zero_())
    fit("--model", "SimGCD")
    (warning,) = metrics("run")["warnings"]
    assert "100% of the unlabelled images are in one class, class0" in warning
    assert warning in capsys.readouterr().err
    assert warning in Path("run/report.html").read_text()
    fit("--model", "SimGCD", "--model.supervised_weight", 1, out="labels-alone")
    assert metrics("labels-alone")["warnings"] == []


@pytest.mark.filterwarnings("always:The run has collapsed")
@pytest.mark.parametrize("share", [0.35, 1])
def test_equal_features_are_told_even_of_a_model_of_the_labels_alone(share, fit, monkeypatch):
    forward = SimGCD.forward
    monkeypatch.setattr(SimGCD, "forward", lambda host, images: 0 * forward(host, images) + 1)
    fit("--model", "SimGCD", "--model.supervised_weight", share)
    assert "all images have the same features" in metrics("run")["warnings"][0]


@pytest.mark.filterwarnings("always:.*could not be made")
@pytest.mark.parametrize("broken", ["diagnostics.attention_sheet", "report.flatten"])
def test_a_failed_picture_costs_nothing_else(fit, monkeypatch, capsys, broken):
    monkeypatch.setattr(f"partco_lightning.results.{broken}", lambda *_: 1 / 0)
    fit()
    assert "could not be made (ZeroDivisionError" in capsys.readouterr().err
    assert checkpoint("run")["global_step"] == 6
    assert len(rows("run")) == metrics("run")["unlabelled"] == 36
    assert Path("run/diagnostics/parts.png").exists()


@pytest.mark.filterwarnings("always:.*moved or edited")
@pytest.mark.parametrize("cached_views", [2, 0])
def test_photographs_moved_or_edited_in_a_run_are_listed(
    fit, own_photos, monkeypatch, cached_views
):
    def meddle(_):
        (own_photos / "unlabelled/4_0.png").rename("elsewhere.png")
        (own_photos / "class0/0_0.png").write_text("no image any more")

    at_step(monkeypatch, 2, meddle)
    fit("--data.cached_views", cached_views)
    reasons = {row["path"]: row["reason"] for row in rows("run", "skipped.csv")}
    assert reasons.keys() == {"unlabelled/4_0.png", "class0/0_0.png"}
    assert reasons["unlabelled/4_0.png"].startswith("moved")
    assert reasons["class0/0_0.png"].startswith("edited")
    assert len(Results("run").embeddings) == (48 if cached_views else 46)
    assert Path("run/report.html").exists()


@pytest.mark.filterwarnings("always:.*moved or edited")
def test_a_run_resumes_though_photographs_have_moved(fit, own_photos):
    fit(out="whole")
    fit("--trainer.max_steps", 3)
    (own_photos / "unlabelled/4_0.png").unlink()
    (own_photos / "unlabelled/1_7.png").rename(own_photos / "class1/1_7.png")
    partco("fit", "--ckpt_path", "run")
    assert same_weights(*(checkpoint(run)["state_dict"] for run in ("whole", "run")))
    assert [row["path"] for row in rows("run", "skipped.csv")] == ["unlabelled/4_0.png"]
    assert "class1/1_7.png" in [row["path"] for row in rows("run")]


@pytest.mark.parametrize("change", ["a new image", "a new label"])
def test_it_does_not_resume_on_other_images_or_labels(fit, own_photos, capsys, change):
    Path("labels.csv").write_text("path,label\n")
    fit("--trainer.max_steps", 3, "--data.labels", "labels.csv")
    if change == "a new image":
        photo(4, 99).save(own_photos / "unlabelled/new.png")
    else:
        Path("labels.csv").write_text("path,label\nunlabelled/1_7.png,class1\n")
    with pytest.raises(SystemExit, match="1"):
        partco("fit", "--ckpt_path", "run")
    assert "other images or labels" in capsys.readouterr().err


@pytest.mark.filterwarnings("always:.*moved or edited")
def test_an_edited_photographs_tokens_are_not_cached_as_the_old_ones(fit, own_photos, monkeypatch):
    fit("--data.cache_dir", "clean-cache", out="clean")
    file, build = own_photos / "unlabelled/4_0.png", TokenCache.build
    original = file.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(TokenCache, "build", lambda *args: photo(1, 99).save(file) or build(*args))
        fit(out="meddled")
    assert "unlabelled/4_0.png" not in [row["path"] for row in rows("meddled")]
    file.write_bytes(original)
    fit()
    np.testing.assert_allclose(Results("run").embeddings, Results("clean").embeddings, atol=1e-2)


def test_resuming_neither_counts_again_nor_drops_the_part_features(fit, monkeypatch):
    Path("own_parts.py").write_text(
        "import torch\n"
        "def pooled(pixels: torch.Tensor) -> torch.Tensor:\n"
        "    return torch.nn.functional.avg_pool2d(pixels, 4).movedim(1, 3)\n"
    )
    flags = ["--model.num_classes", "auto", "--data.part_features", "own_parts.pooled"]
    flags += ["--trainer.max_epochs", 3, "--partco.foreground_threshold", 0.3]
    fit(*flags, out="whole")
    fit(*flags, "--trainer.max_steps", 3)
    monkeypatch.setattr(Discoverer, "count", lambda *_: pytest.fail("counted again"))
    Path("run/diagnostics/k.png").unlink()
    partco("fit", "--ckpt_path", "run", "--trainer.max_steps", 6)
    partco("fit", "--ckpt_path", "run")
    assert same_weights(*(checkpoint(run)["state_dict"] for run in ("whole", "run")))
    assert Path("run/diagnostics/k.png").exists()


def test_an_interrupted_run_resumes_under_a_limit_of_steps(fit, monkeypatch):
    flags = ["--trainer.max_epochs", 4, "--trainer.check_val_every_n_epoch", 1]
    fit(*flags, "--trainer.max_steps", 9, out="whole")
    at_step(monkeypatch, 4, interrupt)
    with pytest.raises(SystemExit):
        fit(*flags)
    partco("fit", "--ckpt_path", "run", "--trainer.max_steps", 9)
    assert same_weights(*(checkpoint(run)["state_dict"] for run in ("whole", "run")))
    assert metrics("run")["history"] == metrics("whole")["history"]


def test_a_run_that_resumes_with_no_epoch_left_reports_what_it_logged(fit):
    fit()
    before = metrics("run")
    partco("fit", "--ckpt_path", "run")
    assert metrics("run") == before
    assert "part_loss" in before["logged"]


@pytest.mark.filterwarnings("always:The run may have collapsed")
def test_a_collapse_into_a_few_classes_is_told_too(fit, monkeypatch):
    def in_turns(host, features):
        return torch.eye(12)[torch.arange(len(features)) % 2]

    monkeypatch.setattr(SimGCD, "logits", in_turns)
    fit("--model", "SimGCD", "--model.num_classes", 12)
    assert "in only 2 of the 12 classes" in metrics("run")["warnings"][0]


@pytest.mark.parametrize("out", [[], ["--out", "run"]])
def test_an_interrupted_discover_goes_on_by_the_same_command(photos, coarse_vit, monkeypatch, out):
    whole = discover(photos, "whole", backbone=coarse_vit, epochs=2, num_classes=6)
    command = [
        "discover",
        photos,
        "--backbone",
        coarse_vit,
        "--epochs",
        2,
        "--num-classes",
        6,
        *out,
    ]
    at_step(monkeypatch, 4, interrupt)
    with pytest.raises(SystemExit):
        partco(*command)
    at_step(monkeypatch, 0, lambda _: pytest.fail("started again"))
    partco(*command)
    run = "run" if out else "runs/folder"
    assert same_weights(checkpoint(whole)["state_dict"], checkpoint(run)["state_dict"])
    with pytest.raises(PartCoError, match=r"Choose another folder with --out\.$"):
        discover(photos, run, backbone=coarse_vit, epochs=2, num_classes=6)


@pytest.mark.draws
def test_discover_without_epochs_builds_no_trainer_and_its_run_is_like_any(
    photos, coarse_vit, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "__init__", lambda *_, **__: pytest.fail("built a Trainer"))
        run = discover(photos, "run", backbone=coarse_vit, epochs=0)
    assert {path.relative_to(run).as_posix() for path in run.rglob("*")} >= FILES
    partco("fit", "--config", "run/config.yaml", "--out", "by-trainer")
    assert rows("by-trainer") == rows(run)
    assert same_weights(checkpoint(run)["state_dict"], checkpoint("by-trainer")["state_dict"])
    again = {row["path"]: row["name"] for row in rows(predict(run, photos))}
    assert all(again[row["path"]] == row["name"] for row in rows(run))
    partco("fit", "--ckpt_path", run, "--trainer.max_epochs", 1)
    assert checkpoint(run)["global_step"] == 3


def test_most_photographs_gone_is_an_error(own_photos, coarse_vit, monkeypatch):
    build = TokenCache.build
    monkeypatch.setattr(
        TokenCache, "build", lambda *a: shutil.rmtree(own_photos, ignore_errors=True) or build(*a)
    )
    with pytest.raises(PartCoError, match="Most of the images were moved"):
        discover(own_photos, backbone=coarse_vit, epochs=0)


def test_sigterm_ends_a_run_with_its_usual_status(fit, monkeypatch):
    at_step(monkeypatch, 4, lambda _: signal.raise_signal(signal.SIGTERM))
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as end:
        fit()
    signal.signal(signal.SIGTERM, before)
    assert end.value.code == 143


def test_discover_goes_on_after_a_kill_before_its_config_and_under_slurm(
    photos, coarse_vit, monkeypatch
):
    for name, value in {"NTASKS": 8, "JOB_NAME": "a", "PROCID": 0, "LOCALID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("partco_lightning.training.saving.write_config", lambda *_: interrupt(0))
        discover(photos, "run", backbone=coarse_vit, epochs=2, num_classes=6)
    assert not Path("run/config.yaml").exists()
    at_step(monkeypatch, 0, lambda _: pytest.fail("started again"))
    assert (
        metrics(discover(photos, "run", backbone=coarse_vit, epochs=2, num_classes=6))["epochs"]
        == 2
    )


def test_an_old_torch_reads_only_the_checkpoints_that_were_written_here(
    photos, coarse_vit, monkeypatch
):
    foreign = discover(photos, "foreign", backbone=coarse_vit, num_classes=6)
    monkeypatch.setattr("partco_lightning.backbones.weights._is_torch_unsafe", lambda: True)
    with pytest.raises(PartCoError, match="CVE-2025-32434"):
        predict(foreign, photos)
    own = discover(photos, "own", backbone=coarse_vit, num_classes=6, fresh=True, seed=1)
    assert len(rows(predict(own, photos))) == 48


def test_results_on_another_drive_name_their_checkpoint_in_full(photos, coarse_vit, monkeypatch):
    def other_drive(*_):
        raise ValueError("path is on mount 'C:', start on mount 'D:'")

    run = discover(photos, "run", backbone=coarse_vit, num_classes=6)
    monkeypatch.setattr(
        "partco_lightning.training.writing.os", Mock(path=Mock(relpath=other_drive))
    )
    assert metrics(predict(run, photos, "out"))["checkpoint"] == str(run.absolute() / "last.ckpt")


@pytest.mark.parametrize(
    ("flags", "is_calibrated"),
    [("--trainer.max_epochs 0", True), ("--data.spare_labels 0.2", True), ("", False)],
)
def test_only_labels_that_were_not_learnt_calibrate_the_confidence(flags, is_calibrated, fit):
    """With so few spare labels, training is undone."""
    fit("--data.zoom", "none", *flags.split())
    stability = checkpoint("run")["partco_lightning"]["predictor"]["classes"]["stability"]
    assert (stability["shift"] != 0) == is_calibrated
    assert Collection("run").is_trained() != is_calibrated


@pytest.mark.parametrize(("epochs", "is_trained"), [(0, False), (1, True)])
def test_a_run_of_no_epochs_is_as_trained_as_the_one_that_it_starts_from(epochs, is_trained, fit):
    fit("--data.zoom", "none", "--trainer.max_epochs", epochs, out="earlier")
    fit("--data.zoom", "none", "--trainer.max_epochs", 0, "--model.init_from", "earlier")
    stability = checkpoint("run")["partco_lightning"]["predictor"]["classes"]["stability"]
    assert (stability["shift"] == 0) == is_trained
    partco("validate", "--ckpt_path", "run", "--out", "scored")
    assert Collection("run").is_trained() == Collection("scored").is_trained() == is_trained
    assert not Path("scored/curve.csv").exists()
