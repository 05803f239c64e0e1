"""Collects a command's predictions from all ranks, and writes them: tables, then pictures."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint

from partco_lightning.cache.view_source import ViewSource
from partco_lightning.clustering.novelty import UNPLACED, novelty
from partco_lightning.datasets.load import Split
from partco_lightning.datasets.scan import changed_since_scan
from partco_lightning.datasets.table import Table
from partco_lightning.distributed import gather
from partco_lightning.errors import PartCoError, say, warn
from partco_lightning.files import write_whole
from partco_lightning.methods.callbacks import Scoring
from partco_lightning.methods.host import Host
from partco_lightning.predictor import Predictions
from partco_lightning.results.decisions import journal_path
from partco_lightning.results.diagnostics import diagnostics
from partco_lightning.results.labels_file import LabelsFile
from partco_lightning.results.outcome import (
    Outcome,
    Scores,
    further_scores,
    signs_of_collapse,
    signs_of_harm,
)
from partco_lightning.results.report import write_report
from partco_lightning.results.tables import write_curve, write_label_issues, write_tables
from partco_lightning.training.history import HistoryKeeper
from partco_lightning.training.predicting import LastPredictions
from partco_lightning.training.settings import Config, write_config
from partco_lightning.training.untrained import UntrainedScore


class ResultFiles(Checkpoint):
    """A `Checkpoint`, so that Lightning keeps it behind the one that saves the weights."""

    def __init__(
        self,
        folder: Path,
        config: Config,
        history: HistoryKeeper,
        untrained: UntrainedScore,
        predicting: LastPredictions | Scoring,
        checkpoint: Path | None = None,
    ) -> None:
        self.folder, self.config, self.predicting = folder, config, predicting
        self.history, self.untrained, self.checkpoint = history, untrained, checkpoint
        self._batches: list[dict[str, torch.Tensor]] = []

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            write_curve(self.history.curves, self.folder)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        assert isinstance(self.predicting, LastPredictions)
        self._write(trainer, pl_module, "train", self.predicting.predictions)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if isinstance(self.predicting, Scoring):
            self._batches = self.predicting.batches
            self._write(
                trainer, pl_module, "test" if trainer.testing else "train", self._collected()
            )

    on_test_end = on_validation_end

    def on_predict_batch_end(self, trainer: Trainer, _: Any, outputs: Any, *__: Any) -> None:
        self._batches.append(outputs)

    def on_predict_end(self, trainer: Trainer, pl_module: Any) -> None:
        found, unfamiliar = self._collected(), None
        if "unfamiliar" in self._batches[0]:
            unfamiliar = set(found.ids[self._column("unfamiliar")].tolist())
        self._write(trainer, pl_module, "predict", found, unfamiliar)

    def _collected(self) -> Predictions:
        return Predictions(*map(self._column, Predictions._fields))

    def _column(self, name: str) -> torch.Tensor:
        return gather(torch.cat([batch[name] for batch in self._batches]))

    def _write(
        self,
        trainer: Trainer,
        host: Host,
        split: Split,
        found: Predictions,
        unfamiliar: set[int] | None = None,
    ) -> None:
        if not trainer.is_global_zero:
            return
        as_trained = split == "train" and host.data.table().split_hash() == host.record.split
        untrained = self.untrained.scores if as_trained else None
        earlier = (self.history, self.checkpoint, untrained)
        write_results(host, split, found, self.folder, self.config, *earlier, unfamiliar)


def write_results(
    host: Host,
    split: Split,
    found: Predictions,
    folder: Path,
    config: Config,
    history: HistoryKeeper | None = None,
    checkpoint: Path | None = None,
    untrained: Scores | None = None,
    unfamiliar: set[int] | None = None,
) -> None:
    """`checkpoint` is the model's, where that is not the folder's own."""
    found = Predictions(*(column.cpu() for column in found))
    if not found.features.isfinite().all():
        raise PartCoError("The model's features are not finite, so its training had diverged.")
    history, source = history or HistoryKeeper(), host.data.view_source(split)
    found = _with_copied_labels(found, source.table)
    outcome = Outcome(source.table, host.record, found, history.curves, history.latest)
    outcome = replace(outcome, untrained=untrained, unfamiliar=unfamiliar, split=split)
    if host.clustering is None and host.settings.supervised_weight == 1:
        outcome = replace(outcome, seeks_new_classes=False)
    if checkpoint is None:
        outcome = replace(
            outcome,
            estimate=host.record.estimate,
            early_stopping=host.record.early_stopping,
            groups=host.image_descriptor.groups,
            epochs=host.current_epoch,
        )
        if host.image_descriptor.is_fused:
            outcome = replace(outcome, features=list(host.image_descriptor.blocks))
    outcome = _without_changed_files(outcome, source.stored_rows(host.data.prediction_view(split)))
    outcome = _with_novelty(outcome)
    is_paused = checkpoint is None and host.global_step and host.current_epoch < host.epochs
    if split != "predict":  # new photographs may well be of one class
        harm = signs_of_harm(outcome) if host.global_step and not is_paused else []
        collapse = (
            signs_of_collapse(outcome)
            if host.global_step or not host.image_descriptor.is_fused
            else []
        )
        outcome = replace(outcome, warnings=[*collapse, *harm])
    write_config(folder, config, source.table.split_hash())
    model_file = "last.ckpt" if checkpoint is None else _path_from(folder, checkpoint)
    remarks = write_label_issues(outcome, folder)
    write_tables(outcome, folder, model_file)
    pictures = {}
    for name, draw in diagnostics(outcome, host, split).items():
        with _optional(f"diagnostics/{name}.png"):
            pictures[name] = draw()
            write_whole(folder / "diagnostics" / f"{name}.png", pictures[name])
    report = folder / "report.html"
    with _optional(report.name):
        write_report(outcome, pictures, report)
    if split == "predict" and checkpoint is not None:
        remarks += _of_a_review(checkpoint.parent)
    if is_paused:
        remarks.append(
            f"Stopped after {host.current_epoch} of {host.epochs} epochs. "
            f"To go on: partco fit --ckpt_path {shlex.quote(str(folder))}"
        )
    for remark in remarks:
        say(remark)
    _tell(outcome, source, folder, report)


def _path_from(folder: Path, file: Path) -> str:
    try:
        return os.path.relpath(file, folder)
    except ValueError:  # on another drive, on Windows
        return str(file.absolute())


def _of_a_review(run: Path) -> list[str]:
    if not journal_path(run, 0).exists() and LabelsFile(run).edited() is None:
        return []
    return [
        f"The classes are those from before {run} was reviewed. For yours, run partco discover "
        "again, and predict from the new run."
    ]


def _with_novelty(outcome: Outcome) -> Outcome:
    """For a run of `discover`. An image that fits no class is at most half sure of the nearest."""
    if outcome.groups is None:
        return outcome
    images, labels = outcome.images, outcome.labels
    order = torch.from_numpy(outcome.table.by_content())
    groups, in_order = (
        outcome.groups[order.argsort()][images.ids],
        order.argsort()[images.ids].argsort(),
    )
    clusters = labels.where(labels >= 0, images.clusters)
    scores = novelty(images.features[in_order], clusters[in_order], groups[in_order])
    scores = scores[in_order.argsort()].masked_fill(images.confidence == 1, 0)
    confidence = images.confidence.where(scores < UNPLACED, images.confidence / 2)
    by_row = dict(zip(images.ids.tolist(), scores.tolist(), strict=True))
    return replace(outcome, images=images._replace(confidence=confidence), novelty=by_row)


def _with_copied_labels(found: Predictions, table: Table) -> Predictions:
    """A copy of a labelled image takes its label, whatever the model says."""
    labels = [table.copied_labels.get(table.keys[row], -1) for row in found.ids.tolist()]
    copied = torch.tensor(labels, dtype=torch.long)
    return found._replace(
        clusters=found.clusters.where(copied < 0, copied),
        confidence=found.confidence.masked_fill(copied >= 0, 1),
    )


def _without_changed_files(outcome: Outcome, cached_rows: set[int]) -> Outcome:
    """A file that changed during the run is listed. Its result stands if its tokens were cached."""
    table, unseen, skipped = outcome.table, [], {}
    for row, change in changed_since_scan(table).items():
        if row in cached_rows:
            skipped[table.paths[row]] = f"{change}; its results are of the file as it was"
        else:
            skipped[table.paths[row]] = change
            unseen.append(row)
    kept = ~torch.isin(outcome.images.ids, torch.tensor(unseen, dtype=torch.long))
    return replace(
        outcome,
        table=replace(table, skipped={**table.skipped, **skipped}),
        images=Predictions(*(column[kept] for column in outcome.images)),
    )


@contextmanager
def _optional(file: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # no picture is worth a finished run
        warn(f"{file} could not be made ({error!r}). The weights and tables are saved.")


def _listed(scores: Scores) -> str:
    return ", ".join(f"{k.title()} {v:.1f}" for k, v in scores.items() if v is not None)


def _what_was_found(outcome: Outcome) -> str:
    clusters = outcome.unlabelled.clusters
    is_new = clusters >= len(outcome.record.known)
    new_images, new_classes = int(is_new.sum()), len(clusters[is_new].unique())
    if outcome.split == "predict":
        return f"Images sorted into the run's classes: {len(clusters):,}."
    return (
        f"Images sorted: {len(clusters) - new_images:,} into known classes, and {new_images:,} "
        f"into new ones. New classes: {new_classes:,}."
    )


def _tell(outcome: Outcome, source: ViewSource, folder: Path, report: Path) -> None:
    say(_what_was_found(outcome))
    if scores := _listed(outcome.accuracy()):
        which = "test" if outcome.split == "test" else "unlabelled"
        say(f"Accuracy on the {which} images: {scores}.")
    if outcome.untrained:
        say(f"Untrained, by clustering the starting features: {_listed(outcome.untrained)}.")
    for line in further_scores(outcome):
        say(line)
    if outcome.early_stopping == "helped":
        say("Training helped: labelled images that it had not seen were classed better after it.")
    if outcome.early_stopping == "no gain":
        say("Training is undone, since labelled images that it had not seen show no clear gain.")
    if outcome.early_stopping == "untested":
        say("Training is undone, since too few images are labelled to tell whether it helped.")
    if unplaced := sum(outcome.is_unplaced(row) for row in outcome.unlabelled.ids.tolist()):
        say(f"Images that clearly fit no class, and are `unplaced`: {unplaced:,}.")
    if outcome.unfamiliar:
        say(f"{len(outcome.unfamiliar):,} images are unlike any class, and marked `unfamiliar`.")
    say(f"Results are in {folder}." + (f" Open {report}." if report.exists() else ""))
    changed = sorted(outcome.table.skipped.keys() - source.table.skipped.keys())
    if changed:
        warn(
            f"{len(changed)} files were moved or edited during the run, such as {changed[0]}. "
            f"They are listed in {folder / 'skipped.csv'}."
        )
    for message in outcome.warnings:
        warn(message)
