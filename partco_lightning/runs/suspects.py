"""Lists the labels that are likely wrong, and the images that repeat another."""

from pathlib import Path

import torch

from partco_lightning.clustering.standing import likely_wrong
from partco_lightning.datasets.labels_csv import to_csv
from partco_lightning.files import write_whole
from partco_lightning.report.outcome import Outcome


def write_suspects(outcome: Outcome, folder: Path) -> list[str]:
    """Returns a sentence for each list that is not empty."""
    labels, copies = folder / "doubtful_labels.csv", folder / "duplicates.csv"
    doubtful, duplicates = _doubtful_labels(outcome), _duplicates(outcome)
    write_whole(labels, to_csv(("path", "label", "suggested"), doubtful))
    write_whole(copies, to_csv(("path", "same_as", "kind"), duplicates))
    remarks = []
    if doubtful:
        remarks.append(f"{len(doubtful):,} labels may be wrong. They are listed in {labels}.")
    if duplicates:
        remarks.append(f"{len(duplicates):,} images repeat another. They are listed in {copies}.")
    return remarks


def _doubtful_labels(outcome: Outcome) -> list[tuple[str, str, str]]:
    """The most doubtful first."""
    images, labels, names = outcome.images, outcome.labels, outcome.record.names
    classes = labels.where(labels >= 0, images.clusters)
    wrong = likely_wrong(images.features.float(), classes, labels >= 0)
    rows, given = images.ids.tolist(), labels.tolist()
    return [
        (outcome.table.paths[rows[place]], names[given[place]], names[suggested])
        for place, suggested in wrong.items()
    ]


def _duplicates(outcome: Outcome) -> list[tuple[str, str, str]]:
    table, bursts = outcome.table, outcome.findings.bursts
    first_with = {key: row for row, key in reversed(list(enumerate(table.keys)))}
    leaders = list(range(len(table)))
    if bursts is not None:
        order = torch.from_numpy(table.by_content())
        leaders = order[bursts][order.argsort()].tolist()
    lines = []
    for row, key in enumerate(table.keys):
        leader = first_with[table.keys[leaders[row]]]
        if first_with[key] != row:
            lines.append((table.paths[row], table.paths[first_with[key]], "copy"))
        elif leader != row:
            lines.append((table.paths[row], table.paths[leader], "near copy"))
    return lines
