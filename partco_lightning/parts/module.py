"""The one module that does PartCo's work."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partco_lightning import distributed
from partco_lightning.errors import PartCoError, require_format, say, warn
from partco_lightning.parts import anchor, recipes
from partco_lightning.parts.heads import PaperHead, ReleaseHead, part_means
from partco_lightning.parts.logits import first_view_logits
from partco_lightning.parts.mapper import Mapper
from partco_lightning.parts.options import Options
from partco_lightning.parts.reading import FirstViewBatch, read_batch
from partco_lightning.queueing import candidates, send
from partco_lightning.runtime import derive_seed, full_precision, own_random_stream
from partco_lightning.vit.patch_source import Sighting, unwrapped

FORMAT = 1
_ORDERS = {"first": (0,), "second": (1,), "both": (0, 1)}
_LATE_START = 0.01  # of the run. A loop may count its steps from 1

_UNFIT_STATE = (
    "The saved state is not that of this PartCo: its recipe, dim or ViT differs. Resume with the "
    "settings that the run began with, from its partco.state_dict()."
)


class _UnfitState(PartCoError, RuntimeError):
    """Also a RuntimeError, which is what callers of torch's `load_state_dict` catch."""


class PartCo(nn.Module):
    """The part loss of a ViT. Call it after the step's forward pass, and add what it returns.

    Give its `parameters()` to the optimiser: they are the part head's, and `anchor` has none. The
    ViT stays the host's, and is in neither `parameters()` nor `state_dict()`.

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
        self._mapper = Mapper(unwrapped(backbone), source, self.options, loader)
        self._seed = distributed.from_rank_zero(lambda: derive_seed(torch.initial_seed(), "parts"))
        self._steps = 0
        self._introduced = False
        self._pairs: Tensor | None = None
        self._terms: dict[str, Tensor] = {}  # of the last step, for a logger
        self._first_weights: Tensor | None = None
        if self.options.recipe == "anchor":
            return
        with own_random_stream(self._seed):
            head = PaperHead if self.options.recipe == "paper" else ReleaseHead
            self.head = head(source.dim, self.options.dim).to(trainable[0])
        self._first_weights = self._some_weights()

    def forward(self, batch: Any, logits: Any = None, progress: float = 1.0) -> Tensor:
        """The weighted part loss of the global batch.

        Args:
            batch: `([view1, view2], labels, ids, is_labelled)`, or what `read_batch` reads.
            logits: Cosine logits, (images, K) or (2 * images, K), or the head's output, in which
                `read_logits` finds them. Without them only the supervised term applies.
            progress: Epochs done, as a share of the run. It drives the recipe's schedule.
        """
        if not 0 <= progress <= 1:
            warn("PartCo's progress is outside 0 to 1. Give epoch / epochs, a share of the run.")
        try:
            read = read_batch(batch, self.options.read_batch)
            if self.options.recipe == "anchor":
                return self.options.weight * self._anchor_loss(read, progress)
            return self.options.weight * self._contrastive_loss(read, logits, progress)
        finally:
            self._mapper.source.release()

    def end_epoch(self) -> None:
        """Warn if no step since the last call found a positive pair, or the head did not train."""
        pairs, self._pairs = self._pairs, None
        if pairs and self.options.weight and self._first_weights is not None:
            if torch.equal(self._first_weights, self._some_weights()):
                warn(
                    "The part head has not changed in this epoch. Give it to your optimiser: "
                    "optimizer.add_param_group({'params': partco.parameters()})."
                )
            self._first_weights = None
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

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().load_state_dict(*args, **kwargs)
        except RuntimeError as error:
            raise _UnfitState(_UNFIT_STATE) from error

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """As a part of the host, it gets no call of `load_state_dict`."""
        saved = {k[len(prefix) :]: v for k, v in state.items() if k.startswith(prefix)}
        shapes = [
            {key: value.shape for key, value in weights.items() if key.startswith("head.")}
            for weights in (saved, dict(self.named_parameters()))
        ]
        if prefix and saved and shapes[0] != shapes[1]:
            raise _UnfitState(_UNFIT_STATE)
        super()._load_from_state_dict(state, prefix, *args)

    def get_extra_state(self) -> dict[str, Any]:
        return {"format": FORMAT, "seed": self._seed, "steps": self._steps, **self._mapper.state()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        require_format("The saved part head", state["format"], FORMAT)
        self._seed, self._steps = state["seed"], state["steps"]
        self._mapper.load(state)

    def _some_weights(self) -> Tensor:
        *_, last = self.head.parameters()
        return last.detach().cpu().float().clone()

    def _anchor_loss(self, batch: FirstViewBatch, progress: float) -> Tensor:
        mapper, strength = self._mapper, anchor.strength(progress)
        if not strength:
            if not self._steps:
                warn(
                    f"The recipe 'anchor' acts in the first {anchor.LASTS:.0%} of a run, and has "
                    "seen no step of that. Add it from the run's start. In a plain loop, give "
                    "PartCo progress=epoch / epochs."
                )
            return torch.zeros((), device=mapper.device)
        if not self._steps and progress > _LATE_START:
            warn(
                f"The recipe 'anchor' starts at {progress:.0%} of the run, so it holds the ViT to "
                "weights that may be trained. Add it from the run's start. In a plain loop, count "
                "the epochs from 0, and to resume, load the saved partco.state_dict()."
            )
        sighting, rows = mapper.source.select(batch.images), torch.arange(len(batch.labels))
        patches = self.options.patches_per_part or anchor.PATCHES_PER_PART
        maps, num_parts = self._maps_of_step(batch, sighting, rows, patches)
        self._introduce(sighting, num_parts, "each part is held near its start")
        foreground = maps[:, 0] > 0
        trained = mapper.source.patch_tokens(rows, foreground)
        untrained = mapper.untrained_patches(rows, foreground)
        losses = []
        for order in _ORDERS[self.options.order]:
            now, visible = part_means(trained, maps, order, num_parts[order])
            before, _ = part_means(untrained, maps, order, num_parts[order])
            of_all_ranks = map(distributed.gather, (now, before, send(visible, now.device)))
            with full_precision(now):
                losses.append(anchor.anchor_loss(*of_all_ranks))
        return strength * torch.stack(losses).mean()

    def _contrastive_loss(self, batch: FirstViewBatch, logits: Any, progress: float) -> Tensor:
        options, source = self.options, self._mapper.source
        device = next(self.parameters()).device
        sighting = source.select(batch.images)
        if logits is not None:
            first_step = not self._introduced
            logits = first_view_logits(
                logits, options.read_logits, sighting, batch.labels, source.dim, check=first_step
            )
        guesses = (
            logits is not None
            and options.unsupervised
            and recipes.uses_pseudo_labels(options.recipe, progress)
        )
        targets = recipes.choose_targets(
            options.recipe, batch.labels.to(device), logits if guesses else None, progress
        )
        rows = candidates(targets.classes >= 0)
        chosen = send(rows, device)
        targets = recipes.Targets(*(distributed.gather(column[chosen]) for column in targets))
        maps, num_parts = self._maps_of_step(batch, sighting, rows, options.patches_per_part)
        if logits is None or not options.unsupervised:
            self._introduce(sighting, num_parts, "labels alone")
        else:
            self._introduce(
                sighting, num_parts, f"labels and the logits of {logits.shape[1]} classes"
            )
        projected = self._project_foreground(maps, rows, batch.first_row)
        losses = []
        for order in _ORDERS[options.order]:
            features, visible = self._pool(projected, maps, order, num_parts[order])
            visible = visible & (targets.classes >= 0)[:, None]
            with full_precision(features):
                loss = recipes.part_loss(options.recipe, features, visible, targets, guesses)
            self._pairs = loss.pairs if self._pairs is None else self._pairs + loss.pairs
            losses.append(loss)
        self._terms = {
            name: torch.stack([loss.terms[name].detach() for loss in losses]).mean()
            for name in losses[0].terms
        }
        return torch.stack([loss.total for loss in losses]).mean()

    def _maps_of_step(
        self, batch: FirstViewBatch, sighting: Sighting, rows: Tensor, patches_per_part: int | None
    ) -> tuple[Tensor, tuple[int, int]]:
        """With the number of parts of each order. It counts the step."""
        maps, num_parts = self._mapper(batch, sighting, rows)
        self._steps += 1
        if patches_per_part is not None:
            finest = _ORDERS[self.options.order][-1]
            seed = derive_seed(self._seed, self._steps, "patches")
            maps = thinned(maps, finest, patches_per_part, seed)
        return maps, num_parts

    def _project_foreground(self, maps: Tensor, rows: Tensor, first_row: int) -> Tensor:
        """The head's output for each foreground patch of those rows, (patches, dim)."""
        foreground = maps[:, 0] > 0
        image, patch = foreground.nonzero(as_tuple=True)
        places = (first_row + rows[image]) * maps.shape[2] + patch
        tokens = self._mapper.source.patch_tokens(rows, foreground)
        return self.head.per_patch(tokens, places, derive_seed(self._seed, self._steps))

    def _pool(
        self, projected: Tensor, maps: Tensor, order: int, parts: int
    ) -> tuple[Tensor, Tensor]:
        """Of all ranks: features, (images, parts, dim), and the visible ones, (images, parts)."""
        means, visible = part_means(projected, maps, order, parts)
        features = self.head.per_part(means)
        return distributed.gather(features), distributed.gather(send(visible, features.device))

    def _introduce(self, sighting: Sighting, parts: tuple[int, int], targets: str) -> None:
        """Say once what was attached to what."""
        if self._introduced:
            return
        self._introduced = True
        source, vit = self._mapper.source, type(self._mapper.vit).__name__
        rows, columns = source.grid()
        counts = " and ".join(str(parts[order]) for order in _ORDERS[self.options.order])
        counts += " part" if counts == "1" else " parts"
        view = "the first view" if sighting.unchanged else "the first view as the step changed it"
        say(
            f"PartCo reads {rows}x{columns} patches of width {source.dim} from {vit}, in {view} "
            f"({len(sighting.images)} images); {counts}, {self._mapper.origin}; {targets}."
        )


def thinned(maps: Tensor, order: int, count: int, seed: int) -> Tensor:
    """`maps`, (images, 2, patches), with at most `count` patches left in each part of `order`.

    Each part keeps its first patches in one shuffled order, so ranks need not agree on more.
    """
    if not len(maps):
        return maps
    shuffled = torch.randperm(maps.shape[2], generator=torch.Generator().manual_seed(seed))
    parts = maps[:, order, shuffled].long()
    number_in_part = F.one_hot(parts).cumsum(dim=1).gather(2, parts[..., None])[..., 0]
    is_kept = (number_in_part <= count)[:, shuffled.argsort()]
    return maps * is_kept[:, None]
