"""The callback on two processes. The part loss sees the images of both."""

from existing import SimGCD, make_loader
from lightning import Trainer, seed_everything

from partco_lightning import PartCoCallback

if __name__ == "__main__":
    seed_everything(0)
    trainer = Trainer(
        accelerator="cpu",  # or "gpu", if you have two
        strategy="ddp",
        devices=2,
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
        callbacks=[PartCoCallback(backbone="backbone", logits="head")],
    )
    trainer.fit(SimGCD(), make_loader(batch_size=16))  # with your own loader, the size per rank
    trainer.print(f"part loss: {trainer.callback_metrics['part_loss']:.3f}")
