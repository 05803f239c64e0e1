"""The `partco` command. This file imports nothing heavy, so that `--help` answers at once."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from partco_lightning.errors import PartCoError, PartCoWarning

CONFIGS = Path(__file__).parent.parent / "configs"
COMMANDS = {
    "fit": "train, score and write the results: partco fit --config cub.yaml",
    "validate": "score a checkpoint on the unlabelled training images",
    "test": "score a checkpoint on the held-out test split",
    "predict": "sort new images: partco predict --ckpt_path FILE --data.root PHOTOS",
    "parts": "build the part maps alone, and draw a preview",
    "estimate-k": "estimate the number of classes, and plot the scores",
}


def main(args: Sequence[str] | None = None) -> None:
    """Run a command line. Bad input ends it with one short message."""
    args = list(sys.argv[1:] if args is None else args)
    # Fresh tensors fill sooner in huge pages: a tenth of a CPU step. torch reads this once.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        with warnings.catch_warnings():
            _tidy_warnings()
            if args[:1] and args[0] in COMMANDS:
                from partco_lightning.cli.commands import run

                run(args[0], args[1:])
            else:
                options = vars(_parser().parse_args(args))
                from partco_lightning.cli.photos import discover

                discover(**options)
    except PartCoError as error:
        print(f"partco: error: {error}", file=sys.stderr)
        raise SystemExit(1) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="partco",
        description="Sort partly labelled images into known and new classes.",
        epilog=f"Bundled configs: {', '.join(sorted(p.stem for p in CONFIGS.glob('*.yaml')))}.",
    )
    parser.add_argument("--version", action="version", version=version("partco-lightning"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "find the classes in your own photographs, and write a report"
    discover = commands.add_parser("discover", help=summary, description=summary)
    for name, text in COMMANDS.items():
        commands.add_parser(name, help=text)
    add = discover.add_argument
    add("photos", help="a folder: each sub-folder is a known class, and `unlabelled` is sorted")
    add("--out", help="folder for the results (default: a new one in runs/)")
    add("--labels", help="a CSV with the columns path and label, which overrides the folders")
    add("--num-classes", type=int, help="known and new classes together (default: estimated)")
    add("--epochs", type=int, help="0 gives a first answer without training")
    add("--backbone", help="default: facebook/dinov2-small on a CPU, -base on a GPU")
    add("--cache-dir", help="where tokens and part maps go (default: your cache folder)")
    add("--seed", type=int, default=0)
    return parser


def _tidy_warnings() -> None:
    """Show our warnings as one line, and hide Lightning's about choices that we made."""
    show = warnings.showwarning

    def show_briefly(message: Warning | str, category: type[Warning], *rest: Any) -> None:
        if issubclass(category, PartCoWarning):
            print(f"partco: warning: {message}", file=sys.stderr)
        else:
            show(message, category, *rest)

    warnings.showwarning = show_briefly  # type: ignore[assignment]
