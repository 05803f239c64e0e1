"""Files that the second release wrote, and the interface that its manual showed."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from partco_lightning import Embedder, discover, sweep
from partco_lightning.backbones import Backbone
from partco_lightning.checkpoint import read_checkpoint
from partco_lightning.review.collection import Collection
from partco_lightning.review.review import Review
from tests.released import interface
from tests.released.comparing import assert_same_answer, move_here
from tests.support.commands import metrics, partco, rows, small
from tests.support.sweeps import Machine

HOSTS = ("simgcd", "selex", "cms", "tuned")
DISCOVERIES = ("untrained", "trained")
HERE = ["--data.root", "table.csv", "--data.cache_dir", "cache"]
pytestmark = pytest.mark.filterwarnings("ignore:.*(count as foreground|no positive pair)")


def assert_same_columns(now, then):
    """Further ones may follow."""
    assert [list(row.items())[: len(then[0])] for row in now] == [list(x.items()) for x in then]


@pytest.fixture
def released():
    return json.loads(Path("interface.json").read_text())


@pytest.mark.parametrize("run", [*HOSTS, *DISCOVERIES])
def test_a_checkpoint_gives_the_same_predictions_and_features(run):
    shutil.rmtree("vit")
    flags = ["--data.root", "photos", "--data.cache_dir", "cache", "--trainer.precision", "32-true"]
    partco("predict", "--ckpt_path", run, *flags, "--out", "now")
    assert "unfamiliar" in rows("now")[0]
    assert_same_answer("now", f"{run}/predict")
    features = Embedder(run)(sorted(Path("photos").glob("*/*.png")))
    np.testing.assert_allclose(features, np.load(f"{run}/embedder.npy"), atol=5e-3)


@pytest.mark.parametrize("host", HOSTS)
def test_a_checkpoint_resumes_from_the_stored_tokens_to_the_same_end(host, monkeypatch):
    passes, prefix = [], Backbone.prefix
    monkeypatch.setattr(Backbone, "prefix", lambda s, x: passes.append(len(x)) or prefix(s, x))
    partco("fit", "--ckpt_path", host, *HERE, "--out", "now")
    assert_same_answer("now", f"{host}-resumed", is_refitted=host == "tuned")
    assert max(passes) <= 8  # to forecast, to find the grid, and to draw the attention
    now, then = metrics("now"), metrics(f"{host}-resumed")
    assert now["history"]["loss"] == pytest.approx(then["history"]["loss"], abs=2e-3)
    for key in ("untrained", "num_classes_range", "estimator", "training"):
        assert now[key] == then[key]


def test_a_reviewed_run_keeps_its_decisions_and_can_undo_them():
    move_here("trained/config.yaml")
    partco("export", "trained", "--out", "exported")
    assert_same_columns(rows("exported", "classes.csv"), rows(".", "exported.csv"))
    with Review("trained") as review:
        titles = [step.title for step in review.decisions.undos]
        assert [title.split()[0] for title in titles] == ["Named", "Set", "Moved"]
        for _ in titles:
            review.undo()
    partco("export", "trained", "--out", "undone")
    undone = {row["path"]: row["class"] for row in rows("undone", "classes.csv")}
    assert undone.items() >= {row["path"]: row["name"] for row in rows("trained")}.items()


@pytest.mark.parametrize("run", [*HOSTS, *DISCOVERIES])
def test_a_run_tells_whether_it_has_learnt_its_labels(run):
    move_here(f"{run}/config.yaml")
    assert (
        read_checkpoint(run)[1].is_trained == Collection(run).is_trained() == (run != "untrained")
    )


def test_the_next_run_takes_over_a_reviewed_one(monkeypatch):
    monkeypatch.setattr("partco_lightning.hardware.has_bfloat16", lambda _: False)  # as it was
    move_here("trained/config.yaml")
    discover("photos", "now", previous="trained", cache_dir="cache")
    assert_same_answer("now", "next", is_refitted=True)


def test_a_sweep_keeps_its_runs_and_gives_the_same_table(monkeypatch):
    machine, expected = Machine(monkeypatch), rows("grid", "table.csv")
    flags = [*small("vit", "table.csv", epochs=1), "--data.cache_dir", "cache"]
    flags += ["--partco.dim", 4, "--data.dataset", "table"]
    grid = {"control": "--partco.weight 0", "parts": ""}
    sweep("grid", grid, flags, seeds=[0], control="control", rates={"parts": [0.1, 0.01]})
    assert machine.started == []
    assert_same_columns(rows("grid", "table.csv"), expected)


def test_every_exported_name_takes_its_arguments_and_has_its_members(released):
    now = interface.exported()
    for path, before in released["exported"].items():
        module, _, name = path.rpartition(".")
        value, arguments = getattr(import_module(module), name), now[path]["arguments"]
        by_place = [argument for argument in before["arguments"] if "POSITIONAL" in argument[1]]
        assert arguments[: len(by_place)] == by_place, path
        assert [argument for argument in before["arguments"] if argument not in arguments] == []
        added = [argument for argument in arguments if argument not in before["arguments"]]
        assert [name for name, _, required in added if required] == [], path
        assert [member for member in before["members"] if not hasattr(value, member)] == [], path


@pytest.mark.parametrize("command", interface.COMMANDS)
def test_every_flag_exists(command, released):
    assert len(released["flags"][command]) >= 4
    assert set(interface.flags(command)) >= set(released["flags"][command])


def test_every_published_config_is_unchanged(released):
    tuned = released["configs"]["tuned.yaml"]  # the changelog has the flags that undo these
    tuned |= {"data": {"zoom": "part"}, "trainer": {"max_epochs": 10}}
    tuned["partco"]["num_parts"] = 1
    del released["configs"]["demo.yaml"]  # the changelog has its step
    assert interface.bundled_configs().items() >= released["configs"].items()
