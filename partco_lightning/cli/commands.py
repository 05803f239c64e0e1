"""What each command does."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from lightning import Callback
from lightning.pytorch.utilities import rank_zero_info

from partco_lightning.cli.config import Setup
from partco_lightning.cli.folder import choose_folder, claimed, keep_outside
from partco_lightning.cli.saving import LastCheckpoint
from partco_lightning.cli.writing import ResultWriter
from partco_lightning.data.png_maps import png_names, write_png_maps
from partco_lightning.errors import PartCoError
from partco_lightning.files import write_whole
from partco_lightning.methods import SimGCD
from partco_lightning.methods.record import read_checkpoint
from partco_lightning.parts.options import Options
from partco_lightning.plugin.callback import PartCoCallback
from partco_lightning.plugin.step import request_maps
from partco_lightning.report import plots, sheets

_ESTIMATE_FORMAT = 1
_OUR_CHOICES = (
    "LightningCLI's args parameter",
    ".*does not have many workers",
    ".*configure_optimizers` returned `None`",
    ".*isinstance.treespec, LeafSpec",
    ".*The number of training batches",
    ".*predict returned None",
    ".*Be aware that when using `ckpt_path`",
    ".*Using `DistributedSampler` with the dataloaders",
)
_NO_NEWS = ("\N{ELECTRIC LIGHT BULB} Tip", "TPU available")


def run(command: str, args: list[str], before: Callable[[Setup], None] | None = None) -> Path:
    """Run one of `COMMANDS`, and return the folder of its results."""
    with _quiet_lightning(), ExitStack() as stack:
        setup = Setup(command, args)
        config, folder = setup.config, Path()
        if setup.trainer.is_global_zero:
            if config.data.dataset == "folder" and config.data.root is not None:
                keep_outside(Path(config.data.root), config.out, config.ckpt_path)
            folder = choose_folder(command, config.out, config.ckpt_path, config.data.dataset)
            stack.enter_context(claimed(folder))
        if before is not None:
            before(setup)
        {"parts": _parts, "estimate-k": _estimate_k}.get(command, _train_or_score)(setup, folder)
        return folder


def _train_or_score(setup: Setup, folder: Path) -> None:
    trainer, host, config, resolved = setup.trainer, setup.model, setup.config, setup.resolved()
    ours: list[Callback] = []
    if setup.command == "fit" and trainer.max_epochs != 0:
        classifies = isinstance(host, SimGCD) and host.settings.num_classes != 1
        logits = "prototypes" if classifies else None
        ours.append(PartCoCallback("backbone", logits, **config.partco.as_dict()))
    ours.append(ResultWriter(folder, resolved))
    if setup.command == "fit" and config.trainer.enable_checkpointing is not False:
        ours.append(LastCheckpoint(folder, resolved))
    trainer.callbacks.extend(ours)  # type: ignore[attr-defined]
    extra = {"return_predictions": False} if setup.command == "predict" else {}
    getattr(trainer, setup.command)(
        host, datamodule=setup.datamodule, ckpt_path=config.ckpt_path, weights_only=True, **extra
    )


def _parts(setup: Setup, folder: Path) -> None:
    if setup.config.ckpt_path is not None:
        raise PartCoError("Parts come from the pretrained backbone. Leave out --ckpt_path.")
    data, options = setup.datamodule, Options(**setup.config.partco.as_dict())
    data.attach(setup.trainer, setup.model)
    table = data.table()
    names = png_names(data.dataset, table, options.order) if setup.config.png else None
    parts = data.build_parts(request_maps(setup.model.backbone, options))
    write_whole(folder / "parts.png", sheets.part_sheet(table, parts, options.order))
    if names is not None:
        maps = parts.maps[:, int(options.order == "second")]
        write_png_maps(folder / "partco_labels", names, maps)
    foreground = (parts.maps[:, 0] > 0).float().mean()
    rank_zero_info(
        f"Found {parts.num_parts[0]} parts and {parts.num_parts[1]} sub-parts, on "
        f"{foreground:.0%} of the patches. Look at {folder / 'parts.png'}."
    )


def _estimate_k(setup: Setup, folder: Path) -> None:
    host = setup.model
    setup.datamodule.attach(setup.trainer, host)
    if setup.config.ckpt_path is not None:
        host.on_load_checkpoint(read_checkpoint(Path(setup.config.ckpt_path))[0])
    estimate = host.estimate(host.settings.estimator)
    content = {**vars(estimate), "format": _ESTIMATE_FORMAT}
    write_whole(folder / "k.json", json.dumps(content, indent=2) + "\n")
    write_whole(folder / "k.png", plots.count_scores(estimate))
    rank_zero_info(
        f"Estimated {estimate.num_classes} classes ({estimate.estimator}). "
        f"The scores are in {folder / 'k.png'}."
    )


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Hide Lightning's advertisements, and its warnings about choices that we made."""

    def is_news(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith(_NO_NEWS)

    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addFilter(is_news)
    try:
        with warnings.catch_warnings():
            for message in _OUR_CHOICES:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        logger.removeFilter(is_news)
