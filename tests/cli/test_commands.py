import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from scipy.optimize import linear_sum_assignment
from sklearn.metrics.cluster import contingency_matrix

from partco_lightning import GCDDataModule
from tests.support.commands import checkpoint, finish, metrics, partco, rows, small, start
from tests.support.making import same_weights


@pytest.fixture
def fit(vit, cub):
    return lambda *more: partco("fit", "--config", "cub.yaml", *small(vit, cub), *more)


@pytest.mark.draws
def test_a_run_writes_its_answer_and_how_to_repeat_it(fit):
    fit("--trainer.default_root_dir", "run")
    found, scores = rows("run"), metrics("run")
    assert list(found[0]) == ["path", "cluster", "name", "is_new", "confidence"]
    counts = contingency_matrix(
        *zip(*((Path(r["path"]).parent.name, r["cluster"]) for r in found), strict=True)
    )
    best = counts[linear_sum_assignment(counts, maximize=True)].sum()
    assert scores["all"] == pytest.approx(100 * best / 36, abs=1e-3)
    assert all(row["name"].startswith("new_") == (row["is_new"] == "True") for row in found)
    assert np.load("run/embeddings.npy").shape == (36, 32)
    config = Path("run/config.yaml").read_text()
    assert torch.__version__.partition("+")[0] in config
    assert scores["split_hash"] in config
    partco("fit", "--config", "run/config.yaml", "--out", "again")
    assert same_weights(*(checkpoint(run)["state_dict"] for run in ("run", "again")))
    partco("validate", "--ckpt_path", "run/last.ckpt", "--trainer.precision", "32-true")
    assert rows("run/validate") == found


def test_a_run_says_what_it_found(fit, capsys):
    fit("--out", "run")
    new = [row["name"] for row in rows("run") if row["is_new"] == "True"]
    said = capsys.readouterr().err
    assert f"{36 - len(new)} into known classes, and {len(new)} into new ones" in said
    assert f"New classes: {len(set(new))}." in said


def test_the_result_is_the_last_epochs(fit):
    fit("--trainer.check_val_every_n_epoch", 1, "--trainer.max_epochs", 4, "--out", "run")
    assert metrics("run")["all"] == pytest.approx(metrics("run")["history"]["all"]["4"], abs=1e-3)
    fit("--trainer.limit_val_batches", 0, "--trainer.max_epochs", 4, "--out", "blind")
    assert same_weights(*(checkpoint(run)["state_dict"] for run in ("run", "blind")))


def test_an_earlier_run_is_kept(fit, capsys):
    fit()
    before = Path("runs/cub/last.ckpt").read_bytes()
    with pytest.raises(SystemExit):
        fit("--out", "runs/cub", "--seed_everything", 1)
    assert "of an earlier run" in capsys.readouterr().err
    fit("--seed_everything", 1)
    assert Path("runs/cub/last.ckpt").read_bytes() == before
    assert Path("runs/cub-2/last.ckpt").exists()


@pytest.mark.parametrize("overlay", [[], ["--config", "selex", "--model.head_width", 64]])
def test_a_stopped_run_resumes_to_the_same_weights(fit, overlay):
    flags = [*overlay, "--trainer.max_epochs", 4]
    fit(*flags, "--out", "whole")
    fit(*flags, "--out", "run", "--trainer.max_steps", 6)
    partco("fit", "--ckpt_path", "run/last.ckpt")
    assert same_weights(*(checkpoint(run)["state_dict"] for run in ("whole", "run")))
    assert rows("whole") == rows("run")


def test_a_finished_run_that_is_resumed_keeps_its_answer(fit):
    fit("--config", "tuned", "--out", "whole")
    shutil.copytree("whole", "run")
    partco("fit", "--ckpt_path", "run/last.ckpt")
    assert same_weights(*(checkpoint(run)["state_dict"] for run in ("whole", "run")))
    assert rows("whole") == rows("run")


@pytest.mark.filterwarnings("always:The run has trained with")
def test_a_run_names_what_it_trains_and_what_changes_on_the_way(fit, capsys):
    fit("--config", "tuned", "--out", "run")
    told = "Tuned, with the part loss `anchor` on the foreground and the zoom `part`"
    assert told in capsys.readouterr().err
    partco("fit", "--ckpt_path", "run", "--partco.weight", 0, "--data.batch_size", 8)
    assert "trained with --partco.weight 1.0 --data.batch_size 16," in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:The run had --trainer.callbacks")
def test_a_checkpoint_from_the_middle_of_an_epoch_resumes_too(fit):
    settings = {"dirpath": "steps", "filename": "fourth", "every_n_train_steps": 4}
    callback = json.dumps({"class_path": "ModelCheckpoint", "init_args": settings})
    fit("--out", "whole", f"--trainer.callbacks+={callback}")
    partco("fit", "--ckpt_path", "steps/fourth.ckpt", "--out", "run")
    assert same_weights(*(checkpoint(run)["state_dict"] for run in ("whole", "run")))


def test_predict_needs_only_the_checkpoint_and_no_faiss(vit, cub, photos, tmp_path):
    backbone = shutil.copytree(vit, tmp_path / "vit")
    partco("fit", "--config", "cub.yaml", *small(backbone, cub), "--out", "run")
    Path("run/last.ckpt").rename("alone.ckpt")
    for folder in ("vit", "run", "cache"):
        shutil.rmtree(folder)
    program = f"""
import sys, partco_lightning
assert "torch" not in sys.modules
for name in partco_lightning.__all__:
    getattr(partco_lightning, name)
partco_lightning.predict("alone.ckpt", {str(photos)!r}, "out", cache_dir="new")
assert "faiss" not in sys.modules
"""
    finish(start("-c", program, HF_HUB_OFFLINE="1"))
    assert len(rows("out")) == 48
    assert metrics("out")["all"] is None


def test_export_writes_the_trained_backbone_for_timm(fit):
    fit("--partco.weight", 0, "--trainer.max_epochs", 1, "--out", "run")
    partco("export", "run", "--out", "exported", "--backbone")
    exported = timm.create_model("local-dir:exported", pretrained=True).blocks[-1].mlp.fc1.weight
    assert exported.equal(checkpoint("run")["state_dict"]["backbone.vit.blocks.2.mlp.fc1.weight"])


def test_parts_draws_a_preview_and_writes_maps(vit, cub):
    partco("parts", "--config", "cub.yaml", *small(vit, cub), "--png", "true", "--out", "out")
    assert Image.open("out/parts.png").width > 1000
    assert len(list(Path("out/partco_labels").rglob("*_label.png"))) == 48


@pytest.mark.draws
def test_estimate_k_on_frozen_and_trained_features(fit, vit, cub):
    partco("estimate-k", "--config", "cub.yaml", *small(vit, cub), "--out", "frozen")
    fit("--model.num_classes", "auto", "--out", "run")
    partco(
        "estimate-k", "--ckpt_path", "run/last.ckpt", "--model.estimator", "gcd", "--out", "trained"
    )
    frozen, trained = (json.loads(Path(f, "k.json").read_text()) for f in ("frozen", "trained"))
    assert metrics("run")["num_classes"] == frozen["num_classes"] == 6
    assert metrics("run")["num_classes_estimated"]
    assert trained["estimator"] == "gcd"
    assert Image.open("trained/k.png").format == "PNG"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data.root nowhere", "Check --data.root"),
        ("--model.backbone resnet18", "no patch tokens"),
        ("--model.num_classes 2", "3 classes are known"),
        ("--data.batch_size 64", "--data.batch_size 48 or less"),
        ("--partco.wieght 1", "wieght"),
        ("--partco.recipe papr", "papr"),
        ("--partco.weight -1", "at least 0"),
        ("--config typo.yaml", "max_epoch"),
        ("--config cubb.yaml", "cub.yaml"),
        ("--config future.yaml", "Upgrade"),
        ("--config frozen --trainer.max_epochs 1", "max_epochs 0"),
        ("--config sptnet", "--model.init_from"),
        ("--ckpt_path typo.yaml", "is damaged"),
        ("--ckpt_path .", "last.ckpt does not exist"),
        ("--config broken.yaml", "broken.yaml is not valid YAML at line 3"),
        ("--model.num_classes 0", "--model.num_classes is 0"),
        ("--model.init_args.lr=-1", "--model.init_args.lr is -1"),
        ("--data.batch_size 1", "--data.batch_size is 1"),
        ("--seed_everything -1", "--seed_everything is -1"),
        ("--trainer.devices 0", "--trainer.devices 0"),
        ("--trainer.accelerator tpu", "--trainer.accelerator tpu"),
        ("--trainer.max_epochs -5", "--trainer.max_epochs -5"),
    ],
)
def test_bad_input_ends_in_a_short_message(fit, capsys, flags, message):
    Path("typo.yaml").write_text("trainer:\n  max_epoch: 3\n")
    Path("broken.yaml").write_text("trainer:\n  max_epochs: 3\n devices: 1\n")
    Path("future.yaml").write_text("format: 99\n")
    with pytest.raises(SystemExit, match="1"):
        fit(*flags.split())
    error = capsys.readouterr().err.partition("partco: error: ")[2]
    assert message in error
    assert len(error) < 900
    assert len(error.splitlines()) == 1 or "Check its spelling" in error
    assert not list(Path("runs").glob("*"))


@pytest.mark.parametrize(
    "flags", ["--num-classes 0", "--num-classes 2", "--seed -1", "--epochs -1"]
)
def test_discover_names_a_bad_flag_as_it_was_typed(photos, capsys, flags):
    with pytest.raises(SystemExit, match="1"):
        partco("discover", photos, *flags.split())
    assert f"error: {flags.replace(' ', ' is ')}" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("discover photos --epohcs 1", "--epohcs"),
        ("fit --config cub.yaml --trainer.max_epohcs 1", "Did you mean --trainer.max_epochs?"),
        ("fit --config cub.yaml --model.lrr=1", "Did you mean --model.lr?"),
        ("fit --batch-size 8", "Did you mean --data.batch_size?"),
        ("predict --dta.root photos", "Did you mean --data.root?"),
        ("export run --out folder --backbone --copy", "Leave them out with --backbone"),
        ("fit --model GCD --model.head_widht 8", "Did you mean --model.head_width?"),
        ("sweep --out grid --row a=--config=gdc", "gcd.yaml"),
        ("sweep --out grid --row a= b= -- --model.lrr=1", "Row a and 1 more: fit has no flag"),
    ],
)
def test_a_mistyped_flag_is_refused_with_the_right_one(args, message, capfd):
    with pytest.raises(SystemExit):
        partco(*args.split())
    assert message in capfd.readouterr().err.splitlines()[-1]


def test_the_librarys_logger_can_silence_its_messages(photos, capsys, caplog):
    GCDDataModule("folder", photos).table()
    assert "Found 12 labelled images" in capsys.readouterr().err
    caplog.set_level(logging.WARNING, "partco_lightning")
    GCDDataModule("folder", photos).table()
    assert capsys.readouterr().err == ""
