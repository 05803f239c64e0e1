"""Each host on a problem that it fails before training and solves after it.

A class is a tint, under grey stripes that lie at another height in each photograph. The stripes
rule the untrained features. Crops move them, so training can learn to ignore them.
"""

import numpy as np
import pytest
from PIL import Image

from tests.support.commands import partco, small
from tests.support.making import save
from tests.support.scoring import accuracy

CLASSES, EACH = 6, 16
KNOWN = (0, 1, 3, 4)
EPOCHS = 20
FAILED = 65  # random clusters score about 30
SOLVED = 80  # with the two new classes in one cluster, the most is 75
SIDE = 40
TINT = 50
STRIPE_PERIOD = 4.375  # one patch of a crop

CONTRASTIVE = {"supervised_weight": 0.1, "backbone_lr_scale": 0.3, "head_width": 256}
SETTINGS = {
    "SimGCD": {"lr": 0.02, "supervised_weight": 0.1, "entropy_weight": 4},
    "GCD": CONTRASTIVE,
    "SelEx": {**CONTRASTIVE, "smoothing": 0.1},
    "SPTNet": {
        "lr": 0.03,
        "final_lr_scale": 0.1,
        "entropy_weight": 4,
        "prompt_lr": 1,
        "prompt_warmup_steps": 1,
        "stage_steps": 5,
        "global_prompt": False,
    },
    "Tuned": {"supervised_weight": 0.1, "entropy_weight": 2},
    "Frozen": {},
}


def striped_photo(label, index, stripes):
    """`stripes` is an amplitude in levels of an 8-bit channel, like `TINT`."""
    colour = np.cos(2 * np.pi * (label / CLASSES + np.arange(3) / 3))
    phase = np.random.default_rng([label, index]).random()
    wave = np.sin(2 * np.pi * (np.arange(SIDE) / STRIPE_PERIOD + phase))
    column = 128 + TINT * colour + stripes * wave[:, None, None]
    return Image.fromarray(column.repeat(SIDE, axis=1).astype(np.uint8))


def write_problem(folder, stripes=70):
    """Half the images of each known class are labelled."""
    for label in range(CLASSES):
        for index in range(EACH):
            home = f"class{label}" if label in KNOWN and index < EACH // 2 else "unlabelled"
            save(striped_photo(label, index, stripes), folder / home / f"{label}_{index}.png")
    return folder


@pytest.fixture
def fit(vit, tmp_path_factory):
    """Runs a host without the part loss, and returns the run's folder."""

    def run(host, photos, epochs, **more):
        out = tmp_path_factory.mktemp(host)
        settings = {"num_classes": CLASSES, **SETTINGS[host], **more}
        partco(
            "fit",
            *("--model", f"partco_lightning.methods.{host}"),
            *(f"--model.{name}={value}" for name, value in settings.items()),
            *small(vit, photos, epochs, batch=32),
            *("--data.dataset", "folder", "--data.first_view", "crop", "--data.cached_views", 8),
            *("--partco.weight", 0, "--trainer.limit_val_batches", 0),
            *("--seed_everything", 0, "--out", out),
        )
        return out

    return run


@pytest.mark.parametrize("host", ["SimGCD", "GCD", "SelEx"])
def test_host_learns_to_ignore_the_stripes(host, fit, tmp_path):
    photos = write_problem(tmp_path / "photos")
    untrained = fit(host, photos, epochs=0)
    trained = fit(host, photos, EPOCHS)
    assert accuracy(untrained) < FAILED
    assert accuracy(trained) > SOLVED


def test_sptnet_learns_from_an_untrained_simgcd(fit, tmp_path):
    """Its model steps compare one crop with and without prompts, so the stripes are fainter."""
    photos = write_problem(tmp_path / "photos", stripes=35)
    start = fit("SimGCD", photos, epochs=0)
    untrained = fit("SPTNet", photos, epochs=0, init_from=f"{start}/last.ckpt")
    trained = fit("SPTNet", photos, epochs=35, init_from=f"{start}/last.ckpt")
    assert accuracy(untrained) < FAILED
    assert accuracy(trained) > SOLVED


def test_tuned_teaches_its_backbone_to_ignore_the_stripes(fit, tmp_path):
    """Its whitening and its mean of views hide stripes unaided, so Frozen judges the backbone."""
    photos = write_problem(tmp_path / "photos")
    untrained = fit("Tuned", photos, epochs=0)
    trained = fit("Tuned", photos, EPOCHS)
    before = fit("Frozen", photos, epochs=0, init_from=f"{untrained}/last.ckpt")
    after = fit("Frozen", photos, epochs=0, init_from=f"{trained}/last.ckpt")
    assert accuracy(before) < FAILED
    assert accuracy(after) > SOLVED
    assert accuracy(trained) > SOLVED


def test_frozen_sorts_the_tints_under_faint_stripes(fit, tmp_path):
    photos = write_problem(tmp_path / "photos", stripes=5)
    assert accuracy(fit("Frozen", photos, epochs=0)) > SOLVED


def test_frozen_is_misled_by_strong_stripes(fit, tmp_path):
    photos = write_problem(tmp_path / "photos")
    assert accuracy(fit("Frozen", photos, epochs=0)) < FAILED
