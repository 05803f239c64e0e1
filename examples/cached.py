"""The token cache for a LightningModule that keeps its own ViT, dataset, losses and optimiser."""

from existing import SimGCD, make_loader
from lightning import Trainer, seed_everything

from partco_lightning import PartCoCallback, cache_tokens


class CachedSimGCD(SimGCD):
    def train_dataloader(self):
        return cache_tokens(self.backbone, make_loader())  # the ViT is on its device by now


if __name__ == "__main__":
    seed_everything(0)
    partco = PartCoCallback(backbone="backbone", logits="head")
    trainer = Trainer(
        max_epochs=3, devices=1, logger=False, enable_checkpointing=False, callbacks=[partco]
    )
    trainer.fit(CachedSimGCD())
    print(f"part loss: {trainer.callback_metrics['part_loss']:.3f}")
