"""Real processes, over gloo."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from tests.support import miniatures
from tests.support.commands import finish, free_port, metrics, partco, rows, small, start
from tests.support.hosts import HOSTS
from tests.support.making import photo, save

NAMES = [kind.__name__ for kind in HOSTS]
TRAINED = [name for name in NAMES if name != "Frozen"]


@pytest.fixture(scope="module")
def out(vit, cub, tmp_path_factory):
    """The folder in which the scenarios ran on one, two and three ranks."""
    folder = tmp_path_factory.mktemp("ranks")
    many = miniatures.cub(folder / "many", ids=(0, 1, 2, 3, 5, 7, 9), each=100, tests=0)
    listing = many / "CUB_200_2011" / "images.txt"
    lines = listing.read_text().splitlines()
    listing.write_text("\n".join(lines[:100] + lines[101:]))  # leaves 499 unlabelled
    for label in range(2):
        save(photo(label, 0), folder / "few" / f"{label}.png")
    script = Path(__file__).with_name("scenarios.py")
    for ranks in "123":
        finish(start(script, ranks, vit, cub, many, folder / ranks, MASTER_PORT=free_port()))
    return folder


@pytest.fixture(scope="module")
def seen(out):
    """What one process saw, then what each of two ranks saw."""
    return [torch.load(out / f"{name}.pt") for name in ("1/rank0", "2/rank0", "2/rank1")]


@pytest.mark.parametrize("run", ["release", "paper", "foreign", *TRAINED])
def test_the_part_head_trains_and_is_equal_on_both_ranks(seen, run):
    _, first, second = (rank.get(run) for rank in seen)
    assert not torch.equal(first["head"], first["first head"])
    assert torch.equal(first["head"], second["head"])
    assert torch.equal(first["weights"], second["weights"])


def test_a_run_stopped_halfway_resumes_to_the_same_weights(seen):
    for name in ("head", "weights"):
        assert torch.equal(seen[1]["resumed"][name], seen[1]["release"][name])


def test_a_build_slower_than_the_groups_timeout(seen):
    assert seen[1]["slow"]["slept"] + seen[2]["slow"]["slept"] == 1
    assert torch.equal(seen[2]["slow"]["weights"], seen[2]["release"]["weights"])


def test_ranks_without_a_label_and_batches_without_a_pair(seen):
    labels = torch.stack([torch.cat(rank["sparse"]["labels"]) for rank in seen[1:]])
    assert set((labels >= 0).sum(dim=0).tolist()) == {0, 1, 2}
    assert seen[1]["sparse"]["weights"].isfinite().all()
    assert torch.equal(seen[1]["sparse"]["head"], seen[2]["sparse"]["head"])


def test_the_ranks_together_draw_what_one_process_draws(seen):
    alone, *ranks = (torch.stack(rank["release"]["ids"]) for rank in seen)
    assert torch.equal(alone, torch.cat(ranks, dim=1))
    assert len(alone.unique(dim=0)) == 12


@pytest.mark.parametrize("run", ["release", "paper", *TRAINED])
def test_losses_and_gradients_are_those_of_one_process(seen, run):
    alone = seen[0][run]
    for rank in seen[1:]:
        assert rank[run]["losses"][0] == pytest.approx(alone["losses"][0], abs=1e-5)
        torch.testing.assert_close(rank[run]["gradients"], alone["gradients"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("host", [*TRAINED, "anchor"])
def test_two_ranks_train_as_one_process_does(seen, host):
    alone, _, second = (rank[host] for rank in seen)
    assert second["losses"] == pytest.approx(alone["losses"], abs=1e-3)
    torch.testing.assert_close(second["weights"], alone["weights"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("host", NAMES)
def test_two_ranks_answer_as_one_process_does(seen, host):
    alone, first, second = (rank[host]["clusters"] for rank in seen)
    assert torch.equal(first, second)
    assert adjusted_rand_score(alone, second) == 1


@pytest.mark.parametrize("ranks", "123")
def test_499_images_give_499_rows_and_one_accuracy(out, ranks):
    alone, run = out / "1" / "fit", out / ranks / "fit"
    for folder in (run, run / "validate"):
        assert [row["path"] for row in rows(folder)] == [row["path"] for row in rows(alone)]
        assert len(rows(folder)) == 499
        assert metrics(folder)["all"] == metrics(run)["all"]
    assert agreement(alone, run) >= 0.97


def test_more_ranks_than_images(out):
    assert [row["path"] for row in rows(out / "3" / "fit" / "predict")] == ["0.png", "1.png"]


def agreement(first, second):
    return np.mean([a["name"] == b["name"] for a, b in zip(rows(first), rows(second), strict=True)])


def test_two_nodes_with_their_own_caches(vit, cub):
    command = ["fit", "--config", "cub.yaml", *small(vit, cub)]
    flags = ["--trainer.strategy=ddp", "--trainer.devices=1", "--trainer.num_nodes=2", "--out=run"]
    flags += ["--trainer.enable_progress_bar=true"]  # which reads the metrics on rank 0 alone
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    nodes = [
        start(
            "-m",
            "partco_lightning",
            *command,
            *flags,
            f"--data.cache_dir=cache{node}",
            NODE_RANK=node,
            **address,
        )
        for node in "01"
    ]
    for node in nodes:
        finish(node)
    partco(*command, "--out", "alone")
    assert agreement("alone", "run") >= 0.97
    assert metrics("run")["untrained"] == pytest.approx(metrics("alone")["untrained"])
