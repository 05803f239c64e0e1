"""Starting a host from another run's weights: `init_from`."""

from dataclasses import dataclass

from torch import Tensor, nn

from partco_lightning.backbones.loading import load_strictly
from partco_lightning.methods.record import ModelRecord, read_checkpoint

_NOT_HEADS = ("backbone", "pretrained", "whitening")


@dataclass(frozen=True)
class EarlierRun:
    path: str
    weights: dict[str, Tensor]
    record: ModelRecord

    @classmethod
    def read(cls, path: str) -> "EarlierRun":
        checkpoint, record = read_checkpoint(path)
        return cls(path, checkpoint["state_dict"], record)

    def load_backbone(self, backbone: nn.Module) -> None:
        load_strictly(backbone, self._weights_of("backbone"), self.path)

    def load_heads(self, host: nn.Module, record: ModelRecord, classifier: str | None) -> None:
        """A head that the earlier method did not have keeps its fresh start."""
        for name, head in host.named_children():
            weights = self._weights_of(name)
            if name in _NOT_HEADS or not weights:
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

    def _weights_of(self, module: str) -> dict[str, Tensor]:
        prefix = f"{module}."
        return {k.removeprefix(prefix): v for k, v in self.weights.items() if k.startswith(prefix)}
