"""Collects a command's answer from all ranks, and writes it."""

from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info

from partco_lightning.cli.saving import write_config
from partco_lightning.data.sources.load import Split
from partco_lightning.distributed import gather
from partco_lightning.files import write_whole
from partco_lightning.methods.host import Sorted
from partco_lightning.report.diagnostics import diagnose
from partco_lightning.report.html import write_report
from partco_lightning.report.results import History, Results, write_tables

_CURVES = {"loss": "loss", "part_loss": "part_loss_epoch"}
_SCORES = ("all", "old", "new")


class ResultWriter(Callback):
    def __init__(self, folder: Path, config: str) -> None:
        self.folder, self.config = folder, config
        self._history: History = {}
        self._batches: list[dict[str, torch.Tensor]] = []

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history = state_dict["history"]

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._note(trainer, _CURVES)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        features = pl_module.features()
        with torch.no_grad():
            images = pl_module.sort(torch.arange(len(features)), features)
        self._write(trainer, pl_module, "train", images)

    def on_validation_batch_end(self, trainer: Trainer, _: Any, outputs: Any, *__: Any) -> None:
        if trainer.state.fn != "fit":
            self._batches.append(outputs)

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end  # type: ignore[assignment]

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            self._write(trainer, pl_module, "train", self._collected())
        elif not trainer.sanity_checking:
            self._note(trainer, dict(zip(_SCORES, _SCORES, strict=True)))

    def on_test_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._write(trainer, pl_module, "test", self._collected())

    def on_predict_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._write(trainer, pl_module, "predict", self._collected())

    def _note(self, trainer: Trainer, logged_as: dict[str, str]) -> None:
        for curve, name in logged_as.items():
            if name in trainer.callback_metrics:
                value = round(float(trainer.callback_metrics[name]), 4)
                self._history.setdefault(curve, {})[trainer.current_epoch + 1] = value

    def _collected(self) -> Sorted:
        columns = (torch.cat([batch[name] for batch in self._batches]) for name in Sorted._fields)
        return Sorted(*map(gather, columns))

    def _write(self, trainer: Trainer, host: Any, split: Split, images: Sorted) -> None:
        if not trainer.is_global_zero:
            return
        images = Sorted(*(column.cpu() for column in images))
        table = host.data.table(split)
        results = Results(table, host.record, images, self._history)
        write_config(self.folder, self.config, table.split_hash())
        write_tables(results, self.folder)
        pictures = diagnose(results, host, split)
        for name, content in pictures.items():
            write_whole(self.folder / "diagnostics" / f"{name}.png", content)
        write_report(results, pictures, self.folder / "report.html")
        scores = [f"{k.title()} {v:.1f}" for k, v in results.accuracy().items() if v is not None]
        if scores:
            rank_zero_info(f"Accuracy on the unlabelled images: {', '.join(scores)}.")
        rank_zero_info(f"Results are in {self.folder}. Open {self.folder / 'report.html'}.")
