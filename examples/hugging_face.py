"""The callback on a transformers ViT. It needs `pip install transformers`, and downloads 90 MB."""

from existing import SimGCD, make_loader
from lightning import Trainer, seed_everything
from transformers import AutoModel

from partco_lightning import PartCoCallback


class TransformersGCD(SimGCD):
    def __init__(self):
        vit = AutoModel.from_pretrained("facebook/dinov2-small").train().requires_grad_(False)
        vit.encoder.layer[-1].requires_grad_(True)
        super().__init__(vit, vit.config.hidden_size)

    def forward(self, images):
        return self.head(self.backbone(pixel_values=images).pooler_output)


if __name__ == "__main__":
    seed_everything(0)
    partco = PartCoCallback(backbone="backbone", logits="head")
    trainer = Trainer(
        max_epochs=1, devices=1, logger=False, enable_checkpointing=False, callbacks=[partco]
    )
    trainer.fit(TransformersGCD(), make_loader(size=56))
    print(f"part loss: {trainer.callback_metrics['part_loss']:.3f}")
