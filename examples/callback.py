"""PartCo in an unedited LightningModule that has its own loader."""

from existing import SimGCD, make_loader
from lightning import Trainer, seed_everything

from partco_lightning import PartCoCallback

if __name__ == "__main__":
    seed_everything(0)
    partco = PartCoCallback(backbone="backbone", logits="head")
    trainer = Trainer(
        max_epochs=3, devices=1, logger=False, enable_checkpointing=False, callbacks=[partco]
    )
    trainer.fit(SimGCD(), make_loader())
    print(f"part loss: {trainer.callback_metrics['part_loss']:.3f}")
