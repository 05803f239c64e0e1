"""A host's steps of validation, testing and prediction."""

from torch import Tensor

from partco_lightning.data.accuracy import GCDAccuracy
from partco_lightning.datasets.load import Split
from partco_lightning.features.views import WHOLE
from partco_lightning.methods.record import ModelRecord
from partco_lightning.methods.sorter import Sorter


class Scorer(Sorter):
    """A method that overrides one of these hooks calls ours too."""

    def on_validation_start(self) -> None:
        if self._is_fitting():
            self.update_centres()
        self._accuracy.reset()

    def on_test_start(self) -> None:
        self._accuracy.reset()

    def validation_step(self, batch: tuple[Tensor, Tensor, Tensor], _: int) -> dict[str, Tensor]:
        """Hidden classes go to the metric, and nowhere else."""
        images, classes, ids = batch
        split: Split = "test" if self.trainer.testing else "train"
        result = self.sort(ids, self._to_sort_by(images, ids, split))
        self._accuracy.update(result.clusters, classes)
        return result._asdict()

    def on_validation_epoch_end(self) -> None:
        scores = {k: v for k, v in self._accuracy.compute().items() if not v.isnan()}
        for name, score in scores.items():
            self.log(name, score, prog_bar=not name.startswith("balanced"), sync_dist=True)

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, batch: tuple[Tensor, Tensor, Tensor], _: int) -> dict[str, Tensor]:
        images, _classes, ids = batch
        features = self._to_sort_by(images, ids, "predict")
        found = self.sort(ids, features)._asdict()
        if self.findings.familiarity is not None:
            found["unfamiliar"] = self.findings.familiarity.is_unfamiliar(features).to(ids.device)
        return found

    def _to_sort_by(self, images: Tensor, ids: Tensor, split: Split) -> Tensor:
        """`forward` of a loader's batch, completed to portraits if the model sorts by those."""
        if self.portrait is None:
            return self(images)
        reader = self.data.feed(split).reader([WHOLE])
        whole = reader.read(ids.tolist(), [WHOLE] * len(ids))[0].to(self.device)
        return self._portraitist(split).portraits(self.portrait, self(images), self(whole), ids)

    def _build(self, record: ModelRecord) -> None:
        self._accuracy = GCDAccuracy(len(record.known), balanced=True)
        super()._build(record)
