"""Rewrites the tables of docs/results.md and its plot, from the runs in benchmarks/results/.

python benchmarks/results_page.py
"""

import csv
import json
import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import yaml
from matplotlib.figure import Figure

from partco_lightning.descriptors.zoom import views_predicted_from
from partco_lightning.metrics import GROUPS
from partco_lightning.sweeps.summary import paired_difference, spread

RESULTS = Path(__file__).with_name("results")
PAGE = RESULTS.parents[1] / "docs" / "results.md"
TITLES = {
    "kmeans": "k-means",
    "simgcd": "SimGCD",
    "control": "Control",
    "partco-simgcd": "PartCo-SimGCD",
    "two-patches": "PartCo-SimGCD, two patches a part",
    "untrained": "Untrained clustering",
    "tuned": "`tuned`",
}
# All, Old and New with DINOv2, from Tables 1 and B of arXiv 2509.22769.
PAPER = {
    "cub": {
        "kmeans": (67.6, 60.6, 71.1),
        "simgcd": (71.5, 78.1, 68.3),
        "partco-simgcd": (81.1, 82.4, 80.5),
    },
    "pets": {"simgcd": (86.2, 85.4, 86.6), "two-patches": (95.2, 92.7, 96.6)},
}
SHOWN = {"cub": list(TITLES), "pets": ["kmeans", "simgcd", "two-patches", "untrained", "tuned"]}
# Each row of a study, with its title and its control.
STUDIES = {
    "parts": {
        "crop-none": ("No parts: the usual view", None),
        "averaged-views": ("No parts, and the mean of the cached views", "crop-none"),
        "crop-object": ("The foreground's crop", "crop-none"),
        "crop-part": ("The foreground's crop, and our part's", "crop-object"),
        "crop-keypoints": ("The foreground's crop, and the annotated head's", "crop-object"),
        "tuned": ("Both crops, and the anchor on the foreground", "crop-part"),
        "anchor-parts": ("The anchor on our parts", "tuned"),
        "loss-foreground": ("The authors' loss on the foreground", "crop-part"),
        "loss-parts": ("The authors' loss on our parts", "loss-foreground"),
        "loss-keypoints": ("The authors' loss on annotated parts", "loss-foreground"),
    },
    "squares": {
        "crop-none": ("The usual view", None),
        "crop-centre": ("A centred square of the foreground's mean size", "crop-none"),
        "crop-object": ("The foreground's crop", "crop-centre"),
        "crop-middle": ("The foreground's crop, and its middle at our part's size", "crop-object"),
        "crop-part": ("The foreground's crop, and our part's", "crop-middle"),
    },
    "anchors": {
        "control": ("SimGCD", None),
        "anchor": ("With the anchor", "control"),
        "eagc-control": ("With EAGC's start, heads and settings", "control"),
        "eagc": ("And its coordination, which is EAGC", "eagc-control"),
    },
}
# Further differences in each study: a row, and the one that it is set against.
FURTHER = {
    "parts": [
        ("tuned", "crop-none"),
        ("tuned", "averaged-views"),
        ("loss-parts", "crop-part"),
        ("loss-keypoints", "loss-parts"),
    ],
    "squares": [
        ("crop-object", "crop-none"),
        ("crop-part", "crop-object"),
        ("crop-part", "crop-none"),
    ],
    "anchors": [("eagc", "control"), ("eagc", "anchor")],
}
# Each host's published All on CUB, and the backbone of that figure.
HOSTS = {
    "gcd": ("GCD", "71.9"),
    "simgcd": ("SimGCD", "71.5"),
    "mugcd": ("μGCD", "74.0"),
    "cipr": ("CiPR", "78.3"),
    "flipclass": ("FlipClass", "79.3"),
    "protogcd": ("ProtoGCD", "75.7"),
    "debgcd": ("DebGCD", "77.5"),
    "hyp-simgcd": ("Hyp-SimGCD", "77.6"),
    "selex": ("SelEx", "83.5"),
    "legogcd": ("LegoGCD", "63.8, with DINO"),
    "cms": ("CMS", "68.2, with DINO"),
    "amend": ("AMEND", "64.9, with DINO"),
    "orca": ("ORCA", ""),
    "rankstats": ("RS+", "33.3, with DINO"),
    "uno": ("UNO+", "35.1, with DINO"),
}
IN_REFERENCE = {"control": "no_part_loss", "partco-simgcd": "parts"}
PAIRED_AT = (70, 200)
STUDIED_AT = {"parts": ("cub", 10), "squares": ("cub-small", 10), "anchors": ("cub", 30)}
VIEW_BYTES = 257 * 768 * 2  # ViT-B/14's tokens of one view, in float16

Curve = dict[int, dict[str, float]]
"""From the number of epochs trained to the scores after them."""


@dataclass
class Run:
    curve: Curve
    facts: dict
    config: dict
    images: int
    untrained: dict | None

    @classmethod
    def read(cls, folder: Path) -> "Run":
        metrics = json.loads((folder / "metrics.json").read_text())
        return cls(
            curve=_curve(_rows(folder / "curve.csv")),
            facts=json.loads((folder / "run.json").read_text()),
            config=yaml.safe_load((folder / "config.yaml").read_text()),
            images=metrics["labelled"] + metrics["unlabelled"],
            untrained=metrics["untrained"],
        )

    @property
    def gigabytes(self) -> float:
        data = self.config["data"]
        trained_on = data["cached_views"] + 2 * (data["first_view"] == "whole")
        views = views_predicted_from(data["zoom"]) + trained_on * (max(self.curve) > 0)
        return views * self.images * VIEW_BYTES / 1e9


def runs_of(dataset: str, row: str) -> dict[int, Run]:
    folders = sorted((RESULTS / dataset / row).glob("seed*"))
    return {int(folder.name.removeprefix("seed")): Run.read(folder) for folder in folders}


def reference_of(dataset: str, row: str) -> Curve:
    """The file counts epochs from 0."""
    if dataset != "cub" or row not in IN_REFERENCE:
        return {}
    lines = [x for x in _rows(RESULTS / "cub" / "reference.csv") if x["run"] == IN_REFERENCE[row]]
    return {epoch + 1: scores for epoch, scores in _curve(lines).items()}


def scores_table(dataset: str) -> str:
    lines = [["Row", "The paper", "The authors' code, rerun", "Ours", "Our seeds"]]
    for row in SHOWN[dataset]:
        runs, reference = runs_of(dataset, row), reference_of(dataset, row)
        paper = " / ".join(map(str, PAPER[dataset].get(row, ())))
        rerun = _at(max(reference), {0: reference}) if reference else ""
        if not runs:
            lines.append([TITLES[row], paper, rerun, "Not run", ""])
        for last in sorted({max(run.curve) for run in runs.values()}, reverse=True):
            reached = {seed: run.curve for seed, run in runs.items() if last in run.curve}
            lines.append([TITLES[row], paper, rerun, _at(last, reached), str(len(reached))])
            paper = rerun = ""
    return _markdown([line[:2] + line[3:] for line in lines] if dataset != "cub" else lines)


def hosts_table() -> str:
    lines = [["Host", "Published, All", "Ours after 10 epochs, All", "Ours after 30", "Hours"]]
    for row, (title, published) in HOSTS.items():
        ours = ["", "Not run", ""]
        if run := runs_of("cub", f"host-{row}").get(0):
            last = " / ".join(f"{run.curve[30][group]:.1f}" for group in GROUPS)
            ours = [f"{run.curve[10]['all']:.1f}", last, f"{run.facts['seconds'] / 3600:.2f}"]
        lines.append([title, published, *ours])
    return _markdown(lines)


def gain_over(control: str, row: str, dataset: str, epoch: int):
    """In All, over the seeds with which both reached that epoch. None without a pair."""

    def scores(name: str) -> dict[int, float]:
        curves = {seed: run.curve for seed, run in runs_of(dataset, name).items()}
        return {seed: curve[epoch]["all"] for seed, curve in curves.items() if epoch in curve}

    return paired_difference(scores(row), scores(control))


def gain_of_parts() -> str:
    lines = [["Row", "Epochs", "Pairs", "All, less the control's"]]
    for row, epoch in product(("partco-simgcd", "two-patches"), PAIRED_AT):
        if gain := gain_over("control", row, "cub", epoch):
            lines.append([TITLES[row], str(epoch), str(gain.pairs), _with_interval(gain)])
    return _markdown(lines)


def further_table(study: str) -> str:
    lines = [["Row", "Against", "Pairs", "Difference in All"]]
    for row, other in FURTHER[study]:
        if gain := gain_over(other, row, *STUDIED_AT[study]):
            lines.append([f"`{row}`", f"`{other}`", str(gain.pairs), _with_interval(gain)])
    return _markdown(lines)


def study_table(study: str) -> str:
    rows, (dataset, epoch) = STUDIES[study], STUDIED_AT[study]
    lines = [["Row", "What it has", "Seeds", "Untrained, All", f"After {epoch} epochs"]]
    lines[0] += ["Against", "Difference in All"]
    for row, (title, control) in rows.items():
        runs = {seed: run for seed, run in runs_of(dataset, row).items() if epoch in run.curve}
        if not runs:
            lines.append([f"`{row}`", title, "", "", "Not run", "", ""])
            continue
        untrained = np.mean([run.untrained["all"] for run in runs.values()])
        scores = _at(0, {seed: {0: run.curve[epoch]} for seed, run in runs.items()})
        gain = control and gain_over(control, row, dataset, epoch)
        against = [f"`{control}`", _with_interval(gain)] if gain else ["", ""]
        lines.append([f"`{row}`", title, str(len(runs)), f"{untrained:.1f}", scores, *against])
    return _markdown(lines)


def costs_table() -> str:
    lines = [["Seed 0 of", "Command", "Machine", "Hours", "Cache"]]
    for dataset, rows in SHOWN.items():
        for row in rows:
            if run := runs_of(dataset, row).get(0):
                machine = f"{run.facts['machine']}, {run.config['trainer']['precision']}"
                cost = [f"{run.facts['seconds'] / 3600:.2f}", f"{run.gigabytes:.1f} GB"]
                lines.append([f"`{dataset}/{row}`", f"`{run.facts['command']}`", machine, *cost])
    return _markdown(lines)


def page() -> str:
    """The page as it stands, with each block between its two marks made anew."""
    blocks = {name: scores_table(name) for name in SHOWN}
    blocks |= {"gain": gain_of_parts(), "hosts": hosts_table(), "costs": costs_table()}
    blocks |= {f"{name}_further": further_table(name) for name in STUDIES}
    blocks |= {name: study_table(name) for name in STUDIES}
    return re.sub(
        r"(<!-- (\w+) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}{blocks[found[2]]}\n{found[3]}",
        PAGE.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


def plot(path: Path) -> None:
    """A line for each seed, since they stop at different epochs. One score is a level line."""
    axes = Figure(figsize=(9, 4), layout="constrained").subplots()
    for number, row in enumerate(SHOWN["cub"]):
        colour, title = f"C{number}", TITLES[row].strip("`")
        if reference := reference_of("cub", row):
            scores = [scores["all"] for scores in reference.values()]
            axes.plot(list(reference), scores, ":", c=colour, label=f"{title}, authors' code")
        for seed, run in runs_of("cub", row).items():
            style = {"alpha": 0.5, "linewidth": 0.7} if seed else {"label": title}
            scores = [scores["all"] for scores in run.curve.values()]
            if len(scores) == 1:
                axes.axhline(scores[0], c=colour, **style)
            else:
                axes.plot(list(run.curve), scores, c=colour, **style)
    axes.set(xlabel="epochs trained", ylabel="All on CUB, %", xlim=(0, 200), ylim=(50, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.legend(frameon=False, loc="outside right center")
    axes.figure.savefig(path, dpi=100)


def _with_interval(gain) -> str:
    def signed(points: float) -> str:
        return f"{points:+.1f}" if round(points, 1) else "0.0"

    interval = "" if gain.low is None else f" ({signed(gain.low)} to {signed(gain.high)})"
    return signed(gain.mean) + interval


def _rows(file: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(file.read_text().splitlines()))


def _curve(rows: list[dict[str, str]]) -> Curve:
    return {int(row["epoch"]): {g: float(row[g]) for g in GROUPS} for row in rows if row["all"]}


def _at(epoch: int, curves: dict[int, Curve]) -> str:
    cells = []
    for group in GROUPS:
        mean, deviation = spread({seed: curve[epoch][group] for seed, curve in curves.items()})
        has_spread = deviation is not None and group == "all"
        cells.append(f"{mean:.1f} ± {deviation:.1f}" if has_spread else f"{mean:.1f}")
    return " / ".join(cells) + (f", after {epoch} epochs" if epoch else "")


def _markdown(lines: list[list[str]]) -> str:
    header, *rows = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join([header, "|---" * len(lines[0]) + "|", *rows])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    plot(PAGE.with_name("pictures") / "curves.png")
