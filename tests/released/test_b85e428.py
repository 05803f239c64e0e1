"""Files that the first release wrote."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning import seed_everything

from examples.existing import SimGCD
from partco_lightning import GCDDataModule, PartCoCallback, PartCoError, Results
from partco_lightning.backbones import Backbone
from tests.released import interface
from tests.released.comparing import assert_same_answer, move_here
from tests.support.commands import checkpoint, metrics, partco
from tests.support.making import make_trainer, same_weights

HOSTS = ("simgcd", "gcd", "selex", "sptnet", "frozen", "tuned")
HERE = ["--data.root", "photos", "--data.labels", "labels.csv", "--data.cache_dir", "cache"]
pytestmark = pytest.mark.filterwarnings("ignore:.*(count as foreground|no positive pair)")


@pytest.mark.parametrize("host", HOSTS)
def test_a_checkpoint_gives_the_same_predictions(host):
    shutil.rmtree("vit")
    flags = ["--data.root", "photos", "--data.cache_dir", "cache", "--trainer.precision", "32-true"]
    partco("predict", "--ckpt_path", f"{host}/last.ckpt", *flags, "--out", "now")
    assert_same_answer("now", f"{host}/predict")


@pytest.mark.parametrize("host", sorted(set(HOSTS) - {"frozen"}))
def test_a_checkpoint_resumes(host):
    before = metrics(host)["history"]
    partco("fit", "--ckpt_path", f"{host}/last.ckpt", *HERE, "--trainer.max_epochs", 3)
    assert checkpoint(host)["global_step"] == 9
    for curve in ("loss", "part_loss"):
        values = metrics(host)["history"][curve]
        assert values == {**before[curve], "3": values["3"]}


def test_tuned_resumes_by_its_first_command_as_it_began(capsys):
    shutil.copytree("tuned", "alone")
    longer = [*HERE, "--trainer.max_epochs", 3]
    partco("fit", "--ckpt_path", "alone/last.ckpt", *longer)
    assert "keeps" not in capsys.readouterr().err
    partco("fit", "--config", "tuned.yaml", *longer, "--out", "tuned", "--ckpt_path", "last")
    said = capsys.readouterr().err
    assert "keeps its --partco.recipe release" in said
    assert "keeps its --data.zoom none" in said
    assert "keeps its --partco.num_parts auto" in said
    assert same_weights(checkpoint("tuned")["state_dict"], checkpoint("alone")["state_dict"])
    config = yaml.safe_load(Path("tuned/config.yaml").read_text())
    assert (config["partco"]["recipe"], config["data"]["zoom"]) == ("release", "none")


def test_a_saved_config_repeats_its_run_from_the_stored_tokens_and_maps(monkeypatch):
    passes, prefix = [], Backbone.prefix
    monkeypatch.setattr(Backbone, "prefix", lambda s, x: passes.append(len(x)) or prefix(s, x))
    stored = sorted(Path("cache").rglob("*.safetensors"))
    partco(
        "fit", "--config", "simgcd/config.yaml", *HERE, "--model.backbone", "vit", "--out", "now"
    )
    assert_same_answer("now", "simgcd")
    assert sorted(Path("cache").rglob("*.safetensors")) == stored
    assert sum(passes) == 16 + 1 + 8  # to forecast, to find the grid, and to draw the attention


@pytest.mark.parametrize("host", HOSTS)
def test_every_key_of_a_saved_config_keeps_its_value(host):
    saved = yaml.safe_load(Path(host, "config.yaml").read_text())
    now = yaml.safe_load(interface.printed("fit", f"--config={host}/config.yaml", "--print_config"))
    assert now["model"]["init_args"].items() >= saved["model"]["init_args"].items()
    for section in ("data", "partco"):
        assert now[section].items() >= saved[section].items()


@pytest.mark.parametrize("host", HOSTS)
def test_a_run_reads_back_with_the_embeddings_of_its_labelled_images(host):
    move_here(f"{host}/config.yaml")
    results, everything = Results(host), Results(f"{host}/predict")
    assert results.is_labelled.sum() == metrics(host)["labelled"]
    order = [everything.paths.index(path) for path in results.paths]
    np.testing.assert_allclose(results.embeddings, everything.embeddings[order], atol=1e-2)
    shutil.rmtree("photos")
    assert (Results(host).embeddings == results.embeddings).all()


def test_a_run_whose_images_are_gone_says_what_it_needs():
    with pytest.raises(PartCoError, match=r"Results\(run, root="):
        Results("tuned").embeddings  # noqa: B018


def test_a_labels_file_gives_the_same_split():
    table = GCDDataModule("folder", "photos", labels="labels.csv").table()
    assert table.known == ["=dunnock", "class0", "class1", "class2"]
    assert table.split_hash() == metrics("tuned")["split_hash"]


def test_a_foreign_hosts_checkpoint_resumes_to_the_same_weights():
    expected = torch.load("foreign-expected.pt", weights_only=True)
    seed_everything(0, verbose=False)
    model, loader = SimGCD(), torch.utils.data.DataLoader(expected["rows"], 16)
    trainer = make_trainer(PartCoCallback("backbone", "head", dim=4), max_epochs=2)
    trainer.fit(model, loader, ckpt_path="foreign.ckpt")
    assert same_weights(model.backbone.blocks[-1].state_dict(), expected["resumed"], 1e-5)


def test_the_changelogs_flags_give_the_first_releases_tuned():
    released = json.loads(Path("interface.json").read_text())
    Path("first.yaml").write_text(yaml.safe_dump(released["configs"]["tuned.yaml"]))
    flags = ["--partco.recipe=release", "--data.zoom=none", "--trainer.max_epochs=200"]
    flags.append("--partco.num_parts=auto")
    now = interface.printed("fit", "--config=tuned.yaml", *flags, "--print_config")
    assert now == interface.printed("fit", "--config=first.yaml", "--print_config")
