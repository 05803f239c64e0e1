"""PartCo under manual optimisation, through the mixin."""

import torch
from existing import SimGCD, make_loader, simgcd_loss
from lightning import Trainer, seed_everything

from partco_lightning import PartCoLoss


class ManualGCD(PartCoLoss, SimGCD):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.attach_partco(self.backbone)

    def training_step(self, batch, _):
        views, labels, _, is_labelled = batch
        z, logits = self(torch.cat(views))
        loss = simgcd_loss(z, logits, labels, is_labelled) + self.partco_loss(batch, logits)
        optimiser = self.optimizers()
        optimiser.zero_grad()
        self.manual_backward(loss)
        optimiser.step()


if __name__ == "__main__":
    seed_everything(0)
    trainer = Trainer(max_epochs=3, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(ManualGCD(), make_loader())
    print(f"part loss: {trainer.callback_metrics['part_loss']:.3f}")
