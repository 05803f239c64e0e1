"""The one module that does PartCo's work."""

from typing import Any

import torch
from torch import Tensor, nn

from partco_lightning import distributed
from partco_lightning.errors import PartCoError, require_format, warn
from partco_lightning.parts import recipes
from partco_lightning.parts.heads import PaperHead, ReleaseHead, pool_parts
from partco_lightning.parts.mapper import Mapper
from partco_lightning.parts.options import Options
from partco_lightning.parts.reading import first_view_logits, read_inputs
from partco_lightning.queueing import candidates, send
from partco_lightning.runtime import derive_seed, full_precision, own_random_stream

FORMAT = 1
_ORDERS = {"first": (0,), "second": (1,), "both": (0, 1)}


class PartCo(nn.Module):
    """The part loss of a ViT. Call it after the step's forward pass, and add what it returns.

    Give its `parameters()` to the optimiser: they are the part head's. The ViT stays the host's,
    and is in neither `parameters()` nor `state_dict()`.

    Args:
        backbone: The ViT, with its frozen blocks already frozen.
        loader: The training DataLoader, to find the parts in. Without it, the first batch serves.
        **options: `weight`, `recipe` and the others of `PartCoCallback`.
    """

    def __init__(self, backbone: nn.Module, loader: Any = None, **options: Any) -> None:
        super().__init__()
        self.options = Options(**options)
        source = self.options.open(backbone)
        trainable = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
        if not trainable:
            source.close()
            raise PartCoError(
                "The backbone is fully frozen, so the part loss could change nothing. Let its last "
                "block train, or set PartCo's weight to 0."
            )
        self._mapper = Mapper(backbone, source, self.options.labeller, self.options.read_batch)
        self._mapper.loader = loader
        self._seed = distributed.from_rank_zero(lambda: derive_seed(torch.initial_seed(), "parts"))
        self._steps = 0
        self._pairs: Tensor | None = None
        with own_random_stream(self._seed):
            head = PaperHead if self.options.recipe == "paper" else ReleaseHead
            self.head = head(source.dim, self.options.dim).to(trainable[0])

    def forward(self, batch: Any, logits: Any = None, progress: float = 1.0) -> Tensor:
        """The weighted part loss of the global batch.

        Args:
            batch: `([view1, view2], labels, ids, is_labelled)`, or what `read_batch` reads.
            logits: Cosine logits of the first view or of both, or a tuple that ends with them.
                Without them only the supervised term applies.
            progress: Epochs done, as a share of the run. It drives the recipe's schedule.
        """
        try:
            return self.options.weight * self._loss(batch, logits, progress)
        finally:
            self._mapper.source.release()

    def end_epoch(self) -> None:
        """Warn if no step since the last call found a positive pair."""
        pairs, self._pairs = self._pairs, None
        if pairs is not None and pairs == 0:
            warn(
                "The part loss found no positive pair in this epoch, so it taught nothing. A batch "
                "needs two labelled images of one class that show the same part. Use a larger "
                "batch, and check is_labelled and the foreground_threshold."
            )

    def average_gradients(self) -> None:
        """Call after `backward` if there are several ranks and DDP does not wrap this module."""
        distributed.average_gradients(self.parameters())

    def close(self) -> None:
        """Take the hooks off the ViT."""
        self._mapper.source.close()

    def get_extra_state(self) -> dict[str, Any]:
        return {"format": FORMAT, "seed": self._seed, "steps": self._steps, **self._mapper.state()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        require_format("The saved part head", state["format"], FORMAT)
        self._seed, self._steps = state["seed"], state["steps"]
        self._mapper.load(state)

    def _loss(self, batch: Any, logits: Any, progress: float) -> Tensor:
        recipe, source = self.options.recipe, self._mapper.source
        inputs = read_inputs(batch, self.options.read_batch)
        images, first_view = len(inputs.images), source.select(inputs.images)
        device = next(self.parameters()).device
        if logits is not None:
            logits = first_view_logits(logits, images, source.passes_before, first_view)
        pseudo_labels = (
            logits is not None
            and self.options.unsupervised
            and recipes.uses_pseudo_labels(recipe, progress)
        )
        targets = recipes.choose_targets(
            recipe, inputs.labels.to(device), logits if pseudo_labels else None, progress
        )
        rows = candidates(targets.classes >= 0)
        chosen = send(rows, device)
        targets = recipes.Targets(*(distributed.gather(column[chosen]) for column in targets))

        maps, num_parts = self._mapper(inputs, rows)
        foreground = maps[:, 0] > 0
        image, patch = foreground.nonzero(as_tuple=True)
        places = (distributed.rank() * images + rows[image]) * maps.shape[2] + patch
        self._steps += 1
        tokens = source.patch_tokens(rows, foreground)
        projected = self.head.per_patch(tokens, places, derive_seed(self._seed, self._steps))
        losses = []
        for order in _ORDERS[self.options.order]:
            shape = (len(rows), num_parts[order])
            slots = image * shape[1] + maps[image, order, patch] - 1
            features = self.head.per_part(pool_parts(projected, slots, shape[0] * shape[1]))
            visible = send(torch.bincount(slots, minlength=len(features)) > 0, device)
            features, visible = (
                distributed.gather(column.unflatten(0, shape)) for column in (features, visible)
            )
            visible = visible & (targets.classes >= 0)[:, None]
            with full_precision(features):
                loss, pairs = recipes.part_loss(recipe, features, visible, targets, pseudo_labels)
            self._pairs = pairs if self._pairs is None else self._pairs + pairs
            losses.append(loss)
        return torch.stack(losses).mean()
