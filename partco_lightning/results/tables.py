"""The files of a run that other tools read."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from partco_lightning.clustering.label_issues import find_label_issues
from partco_lightning.datasets.labels_csv import from_text, to_csv
from partco_lightning.datasets.table import Table
from partco_lightning.files import write_whole
from partco_lightning.metrics import GROUPS
from partco_lightning.results.outcome import History, Outcome

FORMAT = 1


def write_tables(outcome: Outcome, folder: Path, checkpoint: str) -> None:
    """`metrics.json` comes last, so a run that has it has them all."""
    table, record, images = outcome.table, outcome.record, outcome.unlabelled
    names, known = record.names, len(record.known)
    columns = (images.ids.tolist(), images.clusters.tolist(), images.confidence.tolist())
    rows: list[tuple[object, ...]] = [
        (table.paths[row], cluster, names[cluster], cluster >= known, round(confidence, 4))
        for row, cluster, confidence in zip(*columns, strict=True)
    ]
    header = ["path", "cluster", "name", "is_new", "confidence"]
    if outcome.split == "predict":
        header.append("unfamiliar")
        marks = ["" if outcome.unfamiliar is None else r in outcome.unfamiliar for r in columns[0]]
        rows = [(*row, mark) for row, mark in zip(rows, marks, strict=True)]
    elif outcome.novelty is not None:
        header += ["novelty", "unplaced"]
        added = [(round(outcome.novelty[row], 2), outcome.is_unplaced(row)) for row in columns[0]]
        rows = [(*row, *cells) for row, cells in zip(rows, added, strict=True)]
    write_whole(folder / "predictions.csv", _csv_with_domains(header, rows, table, columns[0]))
    write_array(folder / "embeddings.npy", images.features.numpy())
    write_whole(folder / "skipped.csv", to_csv(("path", "reason"), sorted(table.skipped.items())))
    labelled = outcome.labelled
    has_their_features = len(labelled.ids) > 0
    if has_their_features:
        write_array(folder / "labelled_embeddings.npy", labelled.features.numpy())
    labelled_rows = labelled.ids.tolist() if has_their_features else table.labelled.tolist()
    write_whole(folder / "labelled.csv", labelled_csv(table, labelled_rows))
    keys = zip(table.paths, table.keys, strict=True)
    write_whole(folder / "images.csv", to_csv(("path", "key"), keys))
    write_whole(folder / "truth.csv", truth_csv(table))
    if outcome.epochs is not None:
        write_curve(outcome.curves, folder)
    metrics = {
        **outcome.scores(),
        "domains": outcome.scores_by_domain(),
        "warnings": outcome.warnings,
        "untrained": outcome.untrained,
        "num_classes": record.num_classes,
        "num_classes_estimated": record.estimator is not None,
        "num_classes_range": outcome.estimate and outcome.estimate.plausible,
        "estimator": record.estimator,
        "features": outcome.features,
        "training": outcome.early_stopping,
        "is_trained": record.is_trained,
        "labelled": len(labelled_rows),
        "unlabelled": len(images.ids),
        "split_hash": table.split_hash(),
        "checkpoint": checkpoint,
        "epochs": outcome.epochs,
        "logged": outcome.logged,
        "history": outcome.history,
        "format": FORMAT,
    }
    write_whole(folder / "metrics.json", json.dumps(metrics, indent=2) + "\n")


def write_curve(curves: History, folder: Path) -> None:
    """A row for each epoch, with the scores first. What was not logged in it is empty."""
    names = [*GROUPS, *sorted(curves.keys() - set(GROUPS))]
    epochs = sorted({epoch for curve in curves.values() for epoch in curve})
    rows = [[epoch, *(curves.get(name, {}).get(epoch) for name in names)] for epoch in epochs]
    if rows:
        write_whole(folder / "curve.csv", to_csv(["epoch", *names], rows))


def labelled_csv(table: Table, rows: Sequence[int]) -> bytes:
    labels = table.labels.tolist()
    lines = [(table.paths[row], labels[row], table.known[labels[row]]) for row in rows]
    return _csv_with_domains(("path", "cluster", "name"), lines, table, rows)


def _csv_with_domains(
    header: Sequence[str], lines: Sequence[Sequence[object]], table: Table, rows: Sequence[int]
) -> bytes:
    if not table.domains:
        return to_csv(header, lines)
    longer = ((*line, table.domains[row]) for line, row in zip(lines, rows, strict=True))
    return to_csv((*header, "domain"), longer)


def truth_csv(table: Table) -> bytes:
    """The true class of each unlabelled image that has one."""
    rows = [row for row in table.unlabelled if table.truth[row] >= 0]
    lines = ((table.paths[row], table.true_names[table.truth[row]]) for row in rows)
    return to_csv(("path", "class"), lines)


def write_array(path: Path, array: np.ndarray) -> None:
    content = io.BytesIO()
    np.save(content, array)
    write_whole(path, content.getbuffer())


def read_rows(content: bytes) -> list[dict[str, str]]:
    rows = csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline=""), restval="")
    return [{key: from_text(cell) for key, cell in row.items() if key} for row in rows]


def write_label_issues(outcome: Outcome, folder: Path) -> list[str]:
    """Returns a sentence for each list that is not empty."""
    labels, copies = folder / "doubtful_labels.csv", folder / "duplicates.csv"
    issues, duplicates = _label_issues(outcome), _duplicates(outcome)
    write_whole(labels, to_csv(("path", "label", "suggested"), issues))
    write_whole(copies, to_csv(("path", "same_as", "kind"), duplicates))
    remarks = []
    if issues:
        remarks.append(f"Labels that may be wrong: {len(issues):,}. They are listed in {labels}.")
    if duplicates:
        remarks.append(
            f"Images that repeat another: {len(duplicates):,}. They are listed in {copies}."
        )
    return remarks


def _label_issues(outcome: Outcome) -> list[tuple[str, str, str]]:
    """The likeliest to be wrong first."""
    images, labels, names = outcome.images, outcome.labels, outcome.record.names
    classes = labels.where(labels >= 0, images.clusters)
    wrong = find_label_issues(images.features.float(), classes, labels >= 0)
    rows, given = images.ids.tolist(), labels.tolist()
    return [
        (outcome.table.paths[rows[place]], names[given[place]], names[suggested])
        for place, suggested in wrong.items()
    ]


def _duplicates(outcome: Outcome) -> list[tuple[str, str, str]]:
    table, bursts = outcome.table, outcome.groups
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
