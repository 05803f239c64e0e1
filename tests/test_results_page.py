"""The shipped evidence holds together, and the manual's page shows it."""

import csv
import gzip
import json
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from sklearn.metrics.cluster import contingency_matrix

from benchmarks import reproduction, results_page
from benchmarks.middle_crop import moved_to_the_middle
from tests.support.commands import metrics, partco, rows, small

RUNS = sorted(results_page.RESULTS.glob("*/*/seed*"))
IMAGES = {"cub": 5994, "cub-small": 5994, "pets": 3680}
LABELLED = {"cub": 1498, "pets": 942}  # in the community's split


def true_class(path):
    """CUB has a folder for each, and a pet's file is named after its breed."""
    path = Path(path)
    return path.stem.rpartition("_")[0] if path.parent.name == "images" else path.parent.name


@pytest.mark.parametrize("run", RUNS, ids=lambda run: "/".join(run.parts[-3:]))
def test_a_runs_scores_are_those_of_its_predictions(run):
    lines = gzip.decompress((run / "predictions.csv.gz").read_bytes()).decode().splitlines()
    predictions = list(csv.DictReader(lines))
    labelled = LABELLED.get(run.parts[-3], metrics(run)["labelled"])
    assert len({row["path"] for row in predictions}) == IMAGES[run.parts[-3]] - labelled
    classes = [true_class(row["path"]) for row in predictions]
    counts = contingency_matrix(classes, [row["cluster"] for row in predictions])
    score = 100 * counts[linear_sum_assignment(counts, maximize=True)].sum() / len(classes)
    assert metrics(run)["all"] == pytest.approx(score, abs=1e-3)
    assert float(rows(run, "curve.csv")[-1]["all"]) == pytest.approx(score, abs=1e-3)


@pytest.mark.parametrize("run", RUNS, ids=lambda run: "/".join(run.parts[-3:]))
def test_a_runs_config_names_the_other_folders_that_its_command_needs(run):
    command = json.loads((run / "run.json").read_text())["command"]
    folders = r"(init_from|part_maps):? (RUNS/\S+)"
    assert re.findall(folders, (run / "config.yaml").read_text()) == re.findall(folders, command)


def test_the_control_for_the_parts_crop_keeps_its_size_and_stays_in_the_image():
    boxes = np.array([[0, 0, 0.2, 0.4], [0.5, 0.5, 0.9, 0.9], [0, 0, 1, 1]])
    objects = np.array([[0.2, 0.2, 0.8, 0.8], [0, 0, 0.2, 0.2], [0.5, 0.5, 0.7, 0.7]])
    expected = [[0.4, 0.3, 0.6, 0.7], [0, 0, 0.4, 0.4], [0, 0, 1, 1]]
    assert moved_to_the_middle(boxes, objects).tolist() == expected


def test_the_page_is_that_of_the_runs():
    assert results_page.PAGE.read_text(encoding="utf-8") == results_page.page(), (
        results_page.__doc__
    )


@pytest.mark.usefixtures("narrow_heads")
def test_filed_runs_give_their_scores_and_the_paired_gain(vit, cub, monkeypatch, tmp_path):
    results = tmp_path / "results"
    (results / "cub").mkdir(parents=True)
    (results / "cub/reference.csv").write_text("run,epoch,all,old,new\nparts,0,30,40,20\n")
    monkeypatch.setattr(results_page, "RESULTS", results)
    monkeypatch.setattr(results_page, "PAIRED_AT", (2, 3))
    for row in ("control", "partco-simgcd"):
        partco("fit", *reproduction.flags_of(f"cub/{row}", 0, 2), *small(vit, cub, 9), "--out", row)
        facts = {"command": "partco fit", "machine": "a CPU", "seconds": 1800}
        reproduction.file_run(Path(row), results / "cub" / row / "seed0", facts)
    later = {"command": "partco fit --model.init_from RUNS/cub/control/seed0"}
    reproduction.file_run(Path("control"), tmp_path / "later", later)
    assert "    init_from: RUNS/cub/control/seed0\n" in (tmp_path / "later/config.yaml").read_text()
    filed = results / "cub/control/seed0"
    assert str(tmp_path) not in (filed / "config.yaml").read_text()
    assert json.loads((filed / "run.json").read_text()) == facts
    page, ours = results_page.page(), metrics("partco-simgcd")
    scores = f"{ours['all']:.1f} / {ours['old']:.1f} / {ours['new']:.1f}, after 2 epochs"
    assert f"| 81.1 / 82.4 / 80.5 | 30.0 / 40.0 / 20.0, after 1 epochs | {scores} | 1 |" in page
    gain = float(re.search(r"\| PartCo-SimGCD \| 2 \| 1 \| (\S+) \|", page)[1])
    assert gain == pytest.approx(ours["all"] - metrics("control")["all"], abs=0.051)
    assert "| a CPU, 32-true | 0.50 |" in page
