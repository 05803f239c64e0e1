"""The score from before training, against runs that train nothing."""

from pathlib import Path

import pytest

from partco_lightning.methods import SimGCD
from tests.support.commands import checkpoint, metrics, partco, small
from tests.support.making import same_weights

pytestmark = pytest.mark.usefixtures("narrow_heads")

GROUPS = ("all", "old", "new")
NO_TRAINING = ("--trainer.max_epochs", 0)


@pytest.fixture
def fit(vit, cub, monkeypatch):
    monkeypatch.setattr("partco_lightning.training.writing.diagnostics", lambda *_: {})
    flags = ["--config", "cub.yaml", *small(vit, cub), "--partco.weight", 0]
    flags += ["--model.num_classes", 9, "--seed_everything", 2]  # so that k-means has a choice

    def fit(out, *more):
        partco("fit", *flags, *more, "--out", out)
        return metrics(out)

    return fit


def last(scores):
    return {group: scores[group] for group in GROUPS}


def test_a_classifiers_is_that_of_frozen_features_also_after_a_resume(fit, capsys):
    frozen = last(fit("frozen", "--config", "frozen", *NO_TRAINING))
    capsys.readouterr()
    assert fit("run", "--trainer.max_steps", 3)["untrained"] == frozen
    partco("fit", "--ckpt_path", "run")
    assert metrics("run")["untrained"] == frozen
    assert capsys.readouterr().err.count(f"starting features: All {frozen['all']:.1f}") == 2
    assert f"{frozen['all']:.1f}%</dd><dt>All, untrained" in Path("run/report.html").read_text()
    partco("validate", "--ckpt_path", "run")
    partco("test", "--ckpt_path", "run")
    assert metrics("run/validate")["untrained"] == frozen
    assert metrics("run/test")["untrained"] is None

    start = ["--model.init_from", "run/last.ckpt"]
    of_checkpoint = last(fit("frozen-after", "--config", "frozen", *start, *NO_TRAINING))
    assert of_checkpoint != frozen
    assert fit("prompts", "--config", "sptnet", *start, *NO_TRAINING)["untrained"] == of_checkpoint


def test_a_host_with_k_means_uses_its_own_and_trains_as_without_the_score(fit, monkeypatch):
    flags = ["--config", "gcd", "--model.head_width", 64, "--data.cached_views", 0]
    scored = fit("scored", *flags, "--trainer.max_epochs", 1)
    assert scored["untrained"] == last(fit("untrained", *flags, *NO_TRAINING))
    monkeypatch.setattr("partco_lightning.training.untrained.untrained_scores", lambda host: None)
    assert fit("unscored", *flags, "--trainer.max_epochs", 1)["untrained"] is None
    assert same_weights(*(checkpoint(run)["state_dict"] for run in ("scored", "unscored")))


@pytest.mark.filterwarnings("ignore:The run (ended well below|may have collapsed)")
def test_a_run_of_no_epochs_from_trained_weights_shows_no_gain(fit):
    flags = ["--config", "tuned", "--data.zoom", "none", "--partco.weight", 0]
    fit("earlier", *flags, "--trainer.max_epochs", 2, "--model.backbone_lr_scale", 10)
    scores = fit("run", *flags, "--model.init_from", "earlier", *NO_TRAINING)
    assert scores["untrained"] == last(scores)


@pytest.mark.filterwarnings("always:The run ended well below")
def test_a_run_that_ends_well_below_it_says_so(fit, monkeypatch, capsys):
    harmless = fit("harmless", "--model.clustering", "balanced", "--model.lr", 0)
    assert harmless["warnings"] == []
    monkeypatch.setattr(SimGCD, "on_train_end", lambda host: host.prototypes.weight.data.zero_())
    scores = fit("run")
    (warning,) = [message for message in scores["warnings"] if "well below" in message]
    assert f"gave {scores['untrained']['all']:.1f}" in warning
    assert warning in capsys.readouterr().err
    assert warning in Path("run/report.html").read_text()
