"""Hands the objects of a command line to the code that does each command's work."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from partco_lightning.cli.parser import CommandLine
from partco_lightning.data.datamodule import processor_of
from partco_lightning.errors import PartCoError
from partco_lightning.parts.options import Options
from partco_lightning.runs import previews
from partco_lightning.runs.folder import choose_folder, claimed, keep_outside
from partco_lightning.runs.job import Job
from partco_lightning.runs.quiet import quiet_lightning


def run(command: str, args: list[str]) -> None:
    with quiet_lightning(), importing_from_here(), ExitStack() as stack:
        line = CommandLine(command, args)
        data, out, folder = line.datamodule, line.config.out, Path()
        if line.trainer.is_global_zero:
            if data.lists_root and data.root is not None:
                keep_outside(data.root, out, line.checkpoint)
            folder = choose_folder(command, out, line.checkpoint, data.dataset)
            stack.enter_context(claimed(folder))
        if command in ("parts", "estimate-k"):
            _preview(line, folder)
            return
        job = Job(line.model, data, line.resolved(), folder, line.checkpoint, line.saved)
        if command == "fit":
            job.fit(line.trainer_in(folder))
        else:
            job.score(line.trainer_in(folder), command)


def _preview(line: CommandLine, folder: Path) -> None:
    host = line.model
    host.use(line.datamodule, processor_of(line.trainer))
    if line.command == "parts":
        if line.checkpoint is not None:
            raise PartCoError("Parts come from the pretrained backbone. Leave out --ckpt_path.")
        options = Options(**line.config.partco.as_dict())
        previews.write_parts(host, options, folder, line.config.png)
    else:
        if line.saved is not None:
            host.on_load_checkpoint(line.saved)
        previews.write_estimate(host, folder)


@contextmanager
def importing_from_here() -> Iterator[None]:
    """So that `--model my_file.MyMethod` is found. It comes last, and so hides no package."""
    here = str(Path.cwd())
    sys.path.append(here)
    try:
        yield
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(here)]
