"""What a checkpoint keeps of a run's inputs, so that it resumes though they have changed."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from partco_lightning.data.datamodule import GCDDataModule
from partco_lightning.datasets.table import Table
from partco_lightning.methods.host import Host
from partco_lightning.methods.record import ModelRecord
from partco_lightning.parts.labeller import Labeller
from partco_lightning.parts.stored import PartMaps
from partco_lightning.runs.settings import Config

_IMAGES, _MAPS = "partco_images", "partco_maps"


def store_inputs(checkpoint: dict[str, Any], data: GCDDataModule, config: Config) -> None:
    """A folder's listing; and maps from a function, which a checkpoint may not make us import."""
    table, parts = data.table(), data.parts
    if data.dataset == "folder":
        checkpoint[_IMAGES] = {
            "paths": list(table.paths),
            "keys": list(table.keys),
            "labels": table.labels.tolist(),
        }
    from_function = config["data"].get("part_features") is not None or data.has_restored_parts
    if from_function and parts is not None and parts.labeller is not None:
        by_content = parts.maps[table.by_content()]
        checkpoint[_MAPS] = {"maps": by_content, "labeller": parts.labeller.state()}


def stored_keys(checkpoint: dict[str, Any]) -> dict[str, str]:
    """The content's key of each path in a folder. The first release stored none."""
    images = checkpoint.get(_IMAGES, {"paths": [], "keys": []})
    return dict(zip(images["paths"], images["keys"], strict=True))


def prepare_resume(host: Host, data: GCDDataModule, checkpoint: dict[str, Any]) -> bool:
    """Whether there is any training to go on with. An untrained run starts again."""
    record, table = ModelRecord.of(checkpoint), data.table()
    if table.split_hash() != record.split and _IMAGES in checkpoint and data.root is not None:
        table = _as_trained(table, data.root, record.known, **checkpoint[_IMAGES]) or table
    if table.split_hash() != record.split:
        table = data.table_as_first_released() or table
    record.require_split(table.split_hash())
    parts = None
    if _MAPS in checkpoint:
        labeller = Labeller(**checkpoint[_MAPS]["labeller"])
        maps = checkpoint[_MAPS]["maps"][table.by_content().argsort()]
        parts = PartMaps(maps, labeller.num_parts, labeller)
    data.restore(table, parts)
    host.continue_from(checkpoint)
    return checkpoint["global_step"] > 0


def _as_trained(
    now: Table, root: Path, known: list[str], paths: list[str], keys: list[str], labels: list[int]
) -> Table | None:
    """The earlier table, if some of its files were only moved, edited or deleted since."""
    label_before = dict(zip(paths, ([*known, None][label] for label in labels), strict=True))
    keys_before = set(keys)
    moved_to = {}
    for path, key, label in zip(now.paths, now.keys, now.labels.tolist(), strict=True):
        if path in label_before:
            if label_before[path] != [*now.known, None][label]:
                return None
        elif key in keys_before:
            moved_to[key] = path
        else:
            return None
    if 2 * len(keys_before & set(now.keys)) <= len(keys_before):
        return None
    present = set(now.paths)
    paths = [
        path if path in present else moved_to.pop(key, path)
        for path, key in zip(paths, keys, strict=True)
    ]
    return replace(
        now,
        images=[root / path for path in paths],
        paths=paths,
        keys=keys,
        stamps=[""] * len(paths),
        labels=np.array(labels, dtype=np.int64),
        truth=np.full(len(paths), -1),
        known=known,
        copied_labels=now.copied_labels if now.known == known else {},
    )
