"""Runs the paper's rows on all of CUB and Pets, and files each in benchmarks/results/.

    python benchmarks/reproduction.py --root DATA --out RUNS [--only cub/kmeans ...] [-- FLAGS]

Start it in the repository's root. DATA holds CUB_200_2011 and oxford-iiit-pet. A run that is filed
is not repeated, and an interrupted one goes on. To replace one, delete both its folders.
results_page.py then rewrites the manual.
"""

import argparse
import gzip
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

RESULTS = Path(__file__).with_name("results")
ROWS = {
    "kmeans": "--config frozen.yaml --model.clustering plain",
    "untrained": "--config frozen.yaml --model.clustering tree --model.whiten true",
    "simgcd": "--partco.weight 0 --data.first_view crop",
    "control": "--partco.weight 0",
    "partco-simgcd": "",
    "two-patches": "--partco.patches_per_part 2",
    "tuned": "--config tuned.yaml",
}
# What parts give `tuned`: in its crops, with no part loss, and then in that loss.
ALONE = "--config tuned.yaml --partco.weight 0"
RELEASE = "--config tuned.yaml --partco.recipe release --partco.unsupervised true"
RELEASE += " --partco.patches_per_part 2"
UNAVERAGED = f"{ALONE} --model benchmarks.unaveraged.Unaveraged"
PARTS = {
    "averaged-views": f"{ALONE} --data.zoom none",
    "crop-none": f"{UNAVERAGED} --data.zoom none",
    "crop-object": f"{UNAVERAGED} --data.zoom object",
    "crop-part": ALONE,
    "crop-keypoints": f"{ALONE} --model benchmarks.annotated_parts.OnKeypoints",
    "anchor-parts": f"{ROWS['tuned']} --partco.num_parts auto",
    "loss-foreground": RELEASE,
    "loss-parts": f"{RELEASE} --partco.num_parts auto",
    "loss-keypoints": RELEASE,
}
# Those crops again, each beside a square of its size that seeks nothing. `cub-small` is CUB with
# ViT-S, where each seed draws its own split of the classes.
SQUARES = {
    "crop-centre": f"{UNAVERAGED} --data.zoom centre",
    "crop-middle": f"{ALONE} --model benchmarks.middle_crop.AtTheMiddle",
}
SMALL_ROWS = ("crop-none", "crop-object", "crop-part", *SQUARES)
SMALL = "--model.backbone facebook/dinov2-small --trainer.precision 32-true"
SMALL += " --data.num_old_classes 100 --data.split_seed 1{seed}"
# The anchor beside EAGC, for the first 30 epochs. `control` is theirs too.
FIFTH = "--trainer.check_val_every_n_epoch 5"
EAGC = f"--config eagc.yaml --partco.weight 0 {FIFTH}"
ANCHORS = {
    "anchor": f"--partco.recipe anchor {FIFTH}",
    "eagc-control": f"{EAGC} --model.alignment_weight 0 --model.projection_weight 0",
    "eagc": EAGC,
}
ROWS["eagc-reference"] = "--config eagc-reference.yaml --trainer.check_val_every_n_epoch 15"
ROWS |= PARTS | SQUARES | ANCHORS
# Every host that can use the cache, alone, for the first 30 epochs of its schedule.
HOSTS = [
    "simgcd",
    "protogcd",
    "debgcd",
    "hyp-simgcd",
    "legogcd",
    "amend",
    "orca",
    "rankstats",
    "uno",
]
HOSTS += ["gcd", "selex", "cms", "cipr", "mugcd", "flipclass"]
SHORT = "--partco.weight 0 --data.first_view crop --model.trainable_blocks 1"
SHORT += " --trainer.check_val_every_n_epoch 10"
ROWS |= {f"host-{host}": f"--config {host}.yaml {SHORT}" for host in HOSTS[1:]}
ROWS["host-simgcd"] = SHORT
STARTS = {"cub/host-mugcd": "cub/host-gcd"}
STARTS |= dict.fromkeys(("cub/eagc", "cub/eagc-control"), "cub/eagc-reference")
# A row, its seeds, and the epoch at which it stops. The reference is flat from epoch 70 on. The
# cheap rows come first, and a row that comes again goes on from where it stopped.
QUEUE = [
    ("cub/kmeans", (0, 1, 2), None),
    ("pets/kmeans", (0, 1, 2), None),
    ("cub/untrained", (0, 1, 2), None),
    ("pets/untrained", (0, 1, 2), None),
    ("cub/two-patches", (0,), 70),
    ("cub/control", (0,), 70),
    ("cub/simgcd", (0,), None),
    ("cub/two-patches", (0,), None),
    ("cub/control", (0,), None),
    ("cub/partco-simgcd", (0,), 70),
    ("cub/two-patches", (1, 2), 70),
    ("cub/control", (1, 2), 70),
    ("pets/simgcd", (0,), None),
    ("pets/two-patches", (0,), None),
    ("cub/tuned", (0, 1, 2), None),
    ("pets/tuned", (0,), None),
    *((f"cub/{row}", (0, 1, 2), None) for row in (*PARTS, "eagc-reference")),
    *((f"cub-small/{row}", (0, 1, 2), None) for row in SMALL_ROWS),
    *((f"cub/{row}", (0, 1, 2), 30) for row in ANCHORS),
    *((f"cub/host-{host}", (0,), 30) for host in HOSTS),
]


def flags_of(name: str, seed: int, stop: int | None) -> list[str]:
    dataset, row = name.split("/")
    flags = f"--config {dataset.removesuffix('-small')}.yaml {ROWS[row]}"
    if dataset.endswith("-small"):
        flags += f" {SMALL.format(seed=seed)}"
    stopping = "" if stop is None else f"--stop_epoch {stop}"
    return f"{flags} --seed_everything {seed} {stopping}".split()


def is_filed(target: Path, stop: int | None) -> bool:
    """Whether a run is there that went at least that far."""
    if not (target / "run.json").exists():
        return False
    command = json.loads((target / "run.json").read_text())["command"]
    stopped = command.partition("--stop_epoch ")[2]
    return not stopped or (stop is not None and int(stopped.split()[0]) >= stop)


def file_run(run: Path, target: Path, facts: dict) -> None:
    """Keeps the evidence, less the folders of this machine. `facts` go into run.json.

    Another run, or maps, that it needs are named as in its command, so that none is forgotten.
    """
    target.mkdir(parents=True, exist_ok=True)
    config = re.sub(r"(?m)^  (root|cache_dir):.*\n", "", (run / "config.yaml").read_text())
    for name, folder in re.findall(r"\.(\w+) (RUNS/\S+)", facts["command"]):
        config = re.sub(rf"(?m)^( +{name}:).*", rf"\1 {folder}", config)
    (target / "config.yaml").write_text(config)
    for name in ("curve.csv", "metrics.json"):
        shutil.copyfile(run / name, target / name)
    packed = gzip.compress((run / "predictions.csv").read_bytes(), mtime=0)
    (target / "predictions.csv.gz").write_bytes(packed)
    (target / "run.json").write_text(json.dumps(facts, indent=2) + "\n")


def timed_fit(arguments: list[str], run: Path) -> float:
    """The seconds of all attempts so far."""
    clock = run.with_suffix(".seconds")
    run.parent.mkdir(parents=True, exist_ok=True)
    before, start = float(clock.read_text()) if clock.exists() else 0, time.monotonic()
    command = [sys.executable, "-m", "partco_lightning", "fit", *arguments]
    with subprocess.Popen([*command, "--out", run, "--ckpt_path", "last"]) as fit:
        while fit.poll() is None:  # so that a kill loses no time
            time.sleep(1)
            clock.write_text(str(before + time.monotonic() - start))
    if fit.returncode:
        sys.exit(f"{run} failed. The same command goes on.")
    return float(clock.read_text())


def annotated_maps(options: argparse.Namespace) -> Path:
    folder = options.out / "maps"
    command = [sys.executable, "-m", "benchmarks.annotated_parts", options.root, folder]
    if not (folder / "complete").exists():
        subprocess.run(command, check=True)
        (folder / "complete").touch()
    return folder


def present_commit() -> str:
    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=RESULTS.parents[1], text=True)

    if git("status", "--porcelain", "partco_lightning"):
        sys.exit("The package has uncommitted changes, so no commit would describe these runs.")
    return git("rev-parse", "--short", "HEAD").strip()


def main() -> None:
    from common import machine_name

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--root", required=True, help="the folder of the datasets")
    add("--out", type=Path, required=True, help="the folder for the whole runs")
    add("--only", nargs="+", choices=sorted({name for name, *_ in QUEUE}), help="default: all")
    add("--results", type=Path, default=RESULTS, help="where to file them")
    add("flags", nargs="*", help="for partco fit, such as --data.cache_dir FOLDER")
    options, commit = parser.parse_args(), present_commit()
    for name, seeds, stop in QUEUE:
        for seed in seeds if name in (options.only or [name]) else ():
            run, target = (home / name / f"seed{seed}" for home in (options.out, options.results))
            if is_filed(target, stop):
                continue
            flags = flags_of(name, seed, stop)
            local, told = ["--data.root", options.root, *options.flags], ["partco fit", *flags]
            if name in STARTS:
                local += ["--model.init_from", options.out / STARTS[name] / f"seed{seed}"]
                told.append(f"--model.init_from RUNS/{STARTS[name]}/seed{seed}")
            if name == "cub/loss-keypoints":
                local += ["--data.part_maps", annotated_maps(options)]
                told.append("--data.part_maps RUNS/maps")
            seconds = timed_fit([*flags, *local], run)
            facts = {"commit": commit, "command": " ".join(told)}
            file_run(run, target, facts | {"machine": machine_name(), "seconds": round(seconds)})


if __name__ == "__main__":
    main()
