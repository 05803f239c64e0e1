"""Runs a grid of methods and seeds through `partco fit`, and writes the table of last epochs.

    python benchmarks/accuracy.py --out grid --rows control release -- --config cub.yaml

Flags after `--` go to every run. Give the same command again to go on where it stopped.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

WITHOUT = "--partco.weight 0"
ROWS = {
    "frozen": "--config frozen.yaml",
    "frozen-plain": "--config frozen.yaml --model.clustering plain",
    "simgcd": f"{WITHOUT} --data.first_view crop",
    "control": WITHOUT,
    "release": "--partco.recipe release",
    "paper": "--partco.recipe paper",
    "gcd": f"--config gcd.yaml {WITHOUT}",
    "gcd-parts": "--config gcd.yaml",
    "selex": f"--config selex.yaml {WITHOUT}",
    "selex-parts": "--config selex.yaml",
    "tuned": f"--config tuned.yaml {WITHOUT}",
    "tuned-parts": "--config tuned.yaml",
}


def arguments(row: str, shared: list[str]) -> list[str]:
    """The dataset's config, the row's overlay, the shared flags, and then the row's own flags."""
    configs, flags = [], []
    for given in (shared, ROWS.get(row, row.partition("=")[2]).split()):
        words = [
            word for text in given for word in (text.split("=", 1) if text[:2] == "--" else [text])
        ]
        for pair in zip(words[::2], words[1::2], strict=True):
            (configs if pair[0] == "--config" else flags).extend(pair)
    if "frozen.yaml" in configs:
        flags += ["--trainer.max_epochs", "0"]
    return [*configs, "--trainer.limit_val_batches", "0", *flags]


def run(folder: Path, flags: list[str], threads: int | None) -> dict:
    """A finished run is read, and an unfinished one resumed."""
    folder.mkdir(parents=True, exist_ok=True)
    record, metrics = folder / "flags.json", folder / "metrics.json"
    if record.exists() and json.loads(record.read_text()) != flags:
        sys.exit(f"{folder} holds a run with other flags. Choose another --out.")
    record.write_text(json.dumps(flags))
    if not metrics.exists():
        print(f"Running {folder}", flush=True)
        command = [sys.executable, "-m", "partco_lightning", "fit", *flags, "--out", str(folder)]
        environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
        with (folder / "log.txt").open("a") as log:
            done = subprocess.run(
                [*command, "--ckpt_path", "last"], stdout=log, stderr=log, env=environment
            )
        if done.returncode:
            sys.exit(f"The run failed. See {folder / 'log.txt'}.")
    return json.loads(metrics.read_text())


def cell(scores: list[float | None]) -> str:
    if None in scores:
        return "undefined"
    spread = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
    return f"{statistics.mean(scores):.1f}{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--out", type=Path, required=True)
    add("--rows", nargs="+", default=list(ROWS), help=f"of {', '.join(ROWS)}; or NAME='FLAGS'")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--jobs", type=int, default=1, help="runs at once, which share the CPU's cores")
    add("flags", nargs="*", help="for every run: the dataset's config, --data.root and so on")
    options = parser.parse_args()
    if unknown := [row for row in options.rows if row not in ROWS and "=" not in row]:
        parser.error(f"{unknown[0]} is not one of {', '.join(ROWS)}")
    threads = max(1, os.cpu_count() // options.jobs) if options.jobs > 1 else None
    with ThreadPoolExecutor(options.jobs) as pool:
        started = {}
        for row, seed in product(options.rows, options.seeds):
            name, flags = row.partition("=")[0], arguments(row, options.flags)
            flags += ["--seed_everything", str(seed)]
            job = pool.submit(run, options.out / name / f"seed{seed}", flags, threads)
            started.setdefault(name, []).append(job)
    lines = ["| Method | Seeds | All | Old | New |", "|---|---|---|---|---|"]
    for name, runs in started.items():
        cells = [cell([job.result()[group] for job in runs]) for group in ("all", "old", "new")]
        lines.append(f"| {name} | {len(runs)} | {' | '.join(cells)} |")
    table = "\n".join(lines) + "\n\nLast epoch, in percent: mean ± standard deviation.\n"
    (options.out / "table.md").write_text(table)
    print(table)


if __name__ == "__main__":
    main()
