"""Hides Lightning's tips, its repetitions, and its warnings about choices that we made."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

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


@contextmanager
def quiet_lightning() -> Iterator[None]:
    said: set[str] = set()

    def is_news(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_repeated = message in said
        said.add(message)
        return not is_repeated and not message.startswith(_NO_NEWS)

    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addFilter(is_news)
    try:
        with warnings.catch_warnings():
            for message in _OUR_CHOICES:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        logger.removeFilter(is_news)
