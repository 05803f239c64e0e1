"""PartCo in a plain PyTorch loop. The marked lines are all that is new."""

import torch
from existing import Head, make_loader, make_vit, simgcd_loss

from partco_lightning import PartCo

EPOCHS = 3

if __name__ == "__main__":
    torch.manual_seed(0)
    backbone, head, loader = make_vit(), Head(48), make_loader()
    partco = PartCo(backbone, loader)  # new
    parameters = [*backbone.parameters(), *head.parameters()]
    parameters += partco.parameters()  # new
    optimiser = torch.optim.SGD(parameters, lr=0.05, momentum=0.9)
    for epoch in range(EPOCHS):
        for batch in loader:
            views, labels, _, is_labelled = batch
            z, logits = head(backbone(torch.cat(views)))
            loss = simgcd_loss(z, logits, labels, is_labelled)
            part_loss = partco(batch, logits, progress=epoch / EPOCHS)  # new
            optimiser.zero_grad()
            (loss + part_loss).backward()
            optimiser.step()
        partco.end_epoch()  # new: warns if the loss found nothing to learn from
        print(f"part loss: {part_loss:.3f}")
