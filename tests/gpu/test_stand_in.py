"""What can be checked of a GPU run without a GPU: that each tensor is where it should be."""

import json
from pathlib import Path

import pytest

from tests.support.commands import checkpoint, finish, partco, rows, small, start
from tests.support.making import same_weights

QUEUED = "queueing.py: return values.to(device)"  # on CUDA, `send` does not wait


def trained(run):
    return checkpoint(run)["state_dict"]


def classes(run):
    """Each image's known class, or the first image of its new one: rounding can renumber those."""
    first = {}
    return [
        first.setdefault(row["name"], row["path"]) if row["is_new"] == "True" else row["name"]
        for row in rows(run)
    ]


@pytest.mark.filterwarnings("ignore:.*(count as foreground|no positive pair)")
@pytest.mark.parametrize(
    ("recipe", "zoom", "with_parts"), [("release", "none", 6), ("anchor", "object", 4)]
)
def test_a_second_device_gives_the_cpus_answer_and_no_step_waits_for_it(
    recipe, zoom, with_parts, vit, photos
):
    """The anchor has faded by the third epoch."""
    flags = ["--config", "cub.yaml", "--config", "tuned.yaml", *small(vit, photos, epochs=3)]
    flags += ["--partco.recipe", recipe, "--data.zoom", zoom]
    flags += ["--data.dataset", "folder", "--model.num_classes", "auto", "--data.num_workers", 0]
    partco("fit", *flags, "--out", "cpu", "--data.cache_dir", "cpu-cache")
    flags += ["--out", "there", "--data.cache_dir", "cache"]
    finish(start(Path(__file__).with_name("stand_in.py"), "fit", *flags))
    # Rounding alone gives 4e-5 to 1.2e-4, by the processor's kernels.
    assert same_weights(trained("there"), trained("cpu"), 5e-4)
    assert classes("there") == classes("cpu")
    steps = json.loads(Path("waits.json").read_text())
    later_steps = [waits for at, waits in enumerate(steps) if at % 3]  # the first one clusters
    assert later_steps == [[QUEUED]] * with_parts + [[]] * (6 - with_parts)
    if zoom == "object":
        run = ["--ckpt_path", "cpu", "--trainer.precision", "32-true"]
        cold = [*run, "--data.cache_dir", "cold", "--out", "counted"]
        finish(start(Path(__file__).with_name("stand_in.py"), "estimate-k", *cold))
        partco("estimate-k", *run, "--out", "on-cpu")
        found, expected = (
            json.loads(Path(out, "k.json").read_text()) for out in ("counted", "on-cpu")
        )
        assert found["num_classes"] == expected["num_classes"]
