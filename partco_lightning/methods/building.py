"""Builds a host for a dataset: from `init_from`, with its descriptor, its K and its heads."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from partco_lightning.backbones.int8 import why_no_int8
from partco_lightning.backbones.weights import below, load_strictly
from partco_lightning.checkpoint import ModelRecord, read_checkpoint, section
from partco_lightning.clustering.count import Estimate
from partco_lightning.descriptors import choice
from partco_lightning.errors import PartCoError, SettingError, say
from partco_lightning.methods.teacher import Teacher
from partco_lightning.predictor import Predictor
from partco_lightning.runtime import evaluating

DEFINED_HOSTS: dict[str, type] = {}
"""Every subclass of `Host` so far, by the full path of its definition."""

_NOT_HEADS = ("backbone", "pretrained")


def build_for_data(host: Any) -> None:
    """`host` is a `Host` with its DataModule, as in the functions below."""
    table, start = host.data.table(), host.settings.init_from
    earlier = None if start is None else EarlierRun.read(start)
    if earlier is not None:
        host.start_from(earlier)
    known = _known_classes(host, earlier)
    if host.settings.int8 and (why := why_no_int8(host.data.view_source().processor.device)):
        say(f"The frozen blocks do without int8: {why}.")
    fit_descriptor(host)
    count: Any = host.settings.num_classes or table.num_classes or "auto"
    estimator = scores = None
    is_open = host.settings.num_classes is None and table.num_classes is None
    if is_open and earlier and earlier.record.known == table.known and host.kept_means is None:
        count, estimator = earlier.record.num_classes, earlier.record.estimator
    elif count == "auto":
        estimate = estimate_classes(host)
        say(estimate.summary)
        count, estimator, scores = estimate.num_classes, estimate.estimator, estimate.scores
    fewest = len(known if host.kept_means is None else host.kept_means)
    if count < fewest:
        raise SettingError(
            "num_classes",
            f"is {count}, but {fewest} classes are known already. It counts known "
            "and new classes together, so raise it.",
        )
    record = ModelRecord(
        host=name_of(type(host)),
        architecture=host.backbone.architecture,
        image_size=host.data.image_size,
        known=known,
        num_classes=int(count),
        estimator=estimator,
        split=table.split_hash(),
        count_scores=scores,
        is_trained=earlier is not None and earlier.record.is_trained,
    )
    if earlier is not None and host.kept_means is not None:
        names = earlier.record.names
        new_classes = [*names[len(known) :], *[x for x in record.names if x not in names]]
        record = replace(record, new_classes=new_classes[: record.num_classes - len(known)])
    host.build_for(record)
    if earlier is not None:
        earlier.load_heads(host, record, host.classifier)


def _known_classes(host: Any, earlier: "EarlierRun | None") -> list[str]:
    """The table's, or those of a run whose classes are kept. Then it sets `kept_means` too."""
    table = host.data.table()
    if not host.settings.keep_classes:
        if table.known and not len(table.labelled):
            raise PartCoError(
                "A later stage has no labels, and goes on from the one before. Add "
                "--model.init_from RUN --model.keep_classes true, or use partco continual."
            )
        return table.known
    if len(table.labelled):
        raise SettingError("keep_classes", "is for images without labels. Leave it out.")
    if earlier is None:  # a sweep's check comes before that run
        return table.known
    if earlier.class_means is None:
        raise SettingError("keep_classes", f"needs a finished run. Resume {earlier.path} first.")
    host.kept_means = earlier.class_means
    return earlier.record.known


def to_cluster(host: Any, features: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Points, labels and groups for its predictor. A kept class's mean is its one label."""
    host.class_predictor.novel_only = host.data.table().novel_only
    points, labels = host.data.in_content_order(features)
    groups, kept = host.image_descriptor.groups, host.kept_means
    if kept is None:
        return points, labels, groups
    if kept.shape[1] != points.shape[1]:
        raise SettingError("keep_classes", "needs the host and the zoom of the earlier run.")
    numbers = torch.arange(len(kept))
    groups = None if groups is None else torch.cat([groups, len(groups) + numbers])
    return torch.cat([points, kept.to(points)]), torch.cat([labels, numbers.to(labels)]), groups


def fit_descriptor(host: Any) -> None:
    """For the DataModule's zoom."""
    data, source = host.data, host.data.view_source()
    if data.zoom == "both" and host.clustering is None:
        raise SettingError("zoom", "is both, which needs a --model.clustering, such as tree.")
    with evaluating(host.to(source.processor.device)):
        host.image_descriptor = choice.fitted(
            host.image_descriptor, data.zoom, host.embedding_network, source, data.offer()
        )


def estimate_classes(host: Any) -> Estimate:
    """K, from the present features and the visible labels."""
    points = to_cluster(host, host.features())
    return host.class_predictor.estimate(*points, host.settings.estimator)


def name_of(host: type) -> str:
    """The path by which that class is imported."""
    is_built_in = host.__module__.startswith(f"{__package__}.")
    return f"{__package__ if is_built_in else host.__module__}.{host.__qualname__}"


@dataclass(frozen=True)
class EarlierRun:
    """The checkpoint that `init_from` names."""

    path: str
    weights: dict[str, Tensor]
    record: ModelRecord
    class_means: Tensor | None

    @classmethod
    def read(cls, path: str) -> "EarlierRun":
        checkpoint, record = read_checkpoint(path)
        predictor = Predictor()
        predictor.load_state_dict(section(checkpoint)["predictor"])
        means = predictor.class_means(record.num_classes)
        return cls(path, checkpoint["state_dict"], record, means)

    def load_backbone(self, backbone: nn.Module) -> None:
        load_strictly(backbone, below("backbone.", self.weights), self.path)

    def load_heads(self, host: nn.Module, record: ModelRecord, classifier: str | None) -> None:
        """A head that the earlier method did not have keeps its fresh start."""
        for name, head in host.named_children():
            weights = below(f"{name}.", self.weights)
            if name in _NOT_HEADS or isinstance(head, Teacher) or not weights:
                continue
            for key, fresh in head.state_dict().items():
                in_classifier = f"{name}.{key}".startswith(f"{classifier}.")
                if in_classifier and key in weights:
                    weights[key] = self._by_class_name(weights[key], fresh, record)
            load_strictly(head, weights, f"{self.path} ({name})")

    def _by_class_name(self, earlier: Tensor, fresh: Tensor, record: ModelRecord) -> Tensor:
        """A known class takes the row of its name, and new classes take the rows left over.

        A class that has only now been named keeps its fresh row. So do any further new ones.
        """
        has_class_rows = earlier.shape == (self.record.num_classes, *fresh.shape[1:])
        if not has_class_rows or len(fresh) != record.num_classes:
            return earlier
        row_of = {name: row for row, name in enumerate(self.record.names)}
        sources = {row: row_of[name] for row, name in enumerate(record.known) if name in row_of}
        taken = set(sources.values())
        left_over = [row for row in range(len(earlier)) if row not in taken]
        was_new_first = sorted(left_over, key=lambda row: row < len(self.record.known))
        sources.update(zip(range(len(record.known), len(fresh)), was_new_first, strict=False))
        matched = fresh.clone()
        matched[list(sources)] = earlier[list(sources.values())].to(matched)
        return matched
