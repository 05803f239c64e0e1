"""Finds object parts in frozen patch tokens, by PCA and k-means (PartCo, section 3.1)."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, Union

import torch
import torch.nn.functional as F
from torch import Tensor

from partco_lightning.errors import PartCoError, warn
from partco_lightning.kmeans.lloyd import Clustering, kmeans
from partco_lightning.kmeans.with_faiss import faiss_kmeans
from partco_lightning.parts.foreground import (
    HalfSpace,
    by_first_component,
    correction,
    principal_axes,
)
from partco_lightning.runtime import full_precision

Order = Literal["first", "second", "both"]
KMeansLibrary = Literal["faiss", "torch"]
Foreground = Literal["component", "attention"]
PartCount = Union[int, Literal["auto", "fine"]]

MOST_GIVEN_PARTS = 24  # so that their sub-parts can be numbered in a byte
_MOST_PARTS = 10
_FINE_SCATTER = 1 / 6
_MOST_POINTS = 20_000
_SAMPLE_SIZES = (24, 256)


@dataclass(frozen=True)
class LabellerSettings:
    foreground_threshold: float = 0.6
    kmeans: KMeansLibrary = "faiss"
    num_parts: PartCount = "auto"
    foreground: Foreground = "component"

    def identity(self) -> dict[str, Any]:
        """For the cache's names, in which the first release had only the first two settings."""
        unsaid = {"num_parts": "auto", "foreground": "component"}
        return {name: value for name, value in asdict(self).items() if value != unsaid.get(name)}


@dataclass
class Labeller:
    """A fitted transform from patch tokens to part ids. A map depends on its own image alone.

    Attributes:
        direction: (dim,). With `cutoff`, the half-space of the foreground.
        mean, axes, centres: The first-order split: (dim,), (dim, 3) and (parts, 3).
        sub_means, sub_axes: The same inside each part: (parts, dim) and (parts, dim, 3).
        sub_centres, parents: Every sub-part's centre, (sub-parts, 3), and part, counted from 0.
    """

    direction: Tensor
    cutoff: Tensor
    mean: Tensor
    axes: Tensor
    centres: Tensor
    sub_means: Tensor
    sub_axes: Tensor
    sub_centres: Tensor
    parents: Tensor

    @classmethod
    def fit(
        cls, tokens: Tensor, settings: LabellerSettings, attention: Tensor | None = None
    ) -> Labeller:
        """Fit on the final patch tokens of a sample, (images, rows, columns, dim).

        `attention` is the class token's, (images, heads, rows, columns).
        """
        with full_precision(tokens):
            tokens = tokens.float()
            direction, cutoff = _foreground(tokens, attention, settings)
            foreground = tokens[tokens @ direction > cutoff]
            _check_share(len(foreground), tokens[..., 0].numel())
            generator = torch.Generator().manual_seed(0)
            sample = torch.randperm(len(foreground), generator=generator)[:_MOST_POINTS]
            foreground = foreground[sample.to(tokens.device)]
            mean, axes, centres, parts = _split(foreground, settings.kmeans, settings.num_parts)
            inner = [_split(foreground[parts == p], settings.kmeans) for p in range(len(centres))]
        sub_means, sub_axes, sub_centres, _ = zip(*inner)
        parents = [part for part, found in enumerate(sub_centres) for _ in found]
        return cls(
            direction=direction,
            cutoff=cutoff,
            mean=mean,
            axes=axes,
            centres=centres,
            sub_means=torch.stack(sub_means),
            sub_axes=torch.stack(sub_axes),
            sub_centres=torch.cat(sub_centres),
            parents=torch.tensor(parents, device=tokens.device),
        )

    @property
    def num_parts(self) -> tuple[int, int]:
        """Parts of the first and of the second order."""
        return len(self.centres), len(self.sub_centres)

    def __call__(self, tokens: Tensor) -> Tensor:
        """Maps of both orders, (images, 2, rows, columns). 0 is background."""
        with full_precision(tokens):
            foreground = tokens.float() @ self.direction > self.cutoff
            chosen = tokens[foreground].float()
            parts = torch.cdist(_project(chosen, self.mean, self.axes), self.centres).argmin(dim=1)
            inner = torch.einsum("nd,pde->npe", chosen, self.sub_axes)
            inner = inner - torch.einsum("pd,pde->pe", self.sub_means, self.sub_axes)
            own = F.normalize(inner[torch.arange(len(parts)), parts], dim=1)
            distances = torch.cdist(own, self.sub_centres)
            sub_parts = distances.masked_fill(self.parents != parts[:, None], math.inf).argmin(1)
        maps = torch.zeros(*foreground.shape, 2, dtype=torch.uint8, device=tokens.device)
        maps[foreground] = (torch.stack([parts, sub_parts], dim=1) + 1).to(torch.uint8)
        return maps.movedim(-1, 1)

    def state(self) -> dict[str, Tensor]:
        """Tensors on the CPU, from which `Labeller(**state)` rebuilds it."""
        return {field.name: getattr(self, field.name).cpu().contiguous() for field in fields(self)}

    def to(self, device: torch.device) -> Labeller:
        return Labeller(*(getattr(self, field.name).to(device) for field in fields(self)))


def choose_sample(labels: Tensor) -> Tensor:
    """Rows to fit on: one per known class, topped up from the others. `labels` is -1 if hidden."""
    fewest, most = _SAMPLE_SIZES
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).tolist()
    classes = labels.tolist()
    one_each = list({classes[row]: row for row in shuffled if classes[row] >= 0}.values())[:most]
    others = [row for row in shuffled[: 2 * fewest] if row not in one_each]
    return torch.tensor(one_each + others[: max(0, fewest - len(one_each))])


def _foreground(tokens: Tensor, attention: Tensor | None, settings: LabellerSettings) -> HalfSpace:
    usual = by_first_component(tokens, settings.foreground_threshold)
    if settings.foreground == "component":
        return usual
    if attention is None:
        raise PartCoError(
            "The foreground 'attention' needs one of our backbones and GCDDataModule, whose maps "
            "come from that backbone. Choose the foreground 'component'."
        )
    return correction(usual, tokens, attention.float()) or usual


def _check_share(foreground: int, patches: int) -> None:
    advice = "Look at the preview that `partco parts` draws, and set --partco.foreground_threshold."
    if foreground < 2:
        raise PartCoError(f"The sample images have {foreground} foreground patches. {advice}")
    if not 0.05 <= foreground / patches <= 0.95:
        warn(
            f"{foreground / patches:.0%} of the patches count as foreground, so the parts may "
            f"mean little. {advice}"
        )


def _project(tokens: Tensor, mean: Tensor, axes: Tensor) -> Tensor:
    return F.normalize((tokens - mean) @ axes, dim=1)


def _split(
    tokens: Tensor, library: KMeansLibrary, count: PartCount = "auto"
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Mean, axes, centres and each token's part."""
    mean, axes = tokens.mean(dim=0), principal_axes(tokens, 3)
    points = _project(tokens, mean, axes)
    found, centres = _clustering(points, library, count), points[:1]
    if found is not None:
        largest_first = _sizes(found).sort(dim=0, descending=True, stable=True).indices
        centres = found.centres[largest_first]
    return mean, axes, centres, torch.cdist(points, centres).argmin(dim=1)


def _clustering(points: Tensor, library: KMeansLibrary, count: PartCount) -> Clustering | None:
    """None if the points cannot be split."""
    cluster = faiss_kmeans if library == "faiss" else kmeans
    if isinstance(count, int):
        return cluster(points, count)
    tried = [cluster(points, k) for k in range(2, min(_MOST_PARTS, len(points)) + 1)]
    if count == "auto":
        distinct = [found for found in tried if _distinctness(found) > 0]
        return max(distinct, key=_distinctness, default=None)
    # `fine` takes the fewest parts in which little of the points' scatter is left.
    fine = (found for found in tried if found.inertia <= _FINE_SCATTER * len(points))
    return next(fine, tried[-1] if tried else None)


def _distinctness(found: Clustering) -> float:
    """The paper's score, which is high for far-apart clusters of even size."""
    sizes = _sizes(found)
    separation = torch.pdist(found.centres.cpu()).min()
    evenness = (sizes.min() / sizes.max()).cpu()
    return float(separation * evenness)


def _sizes(found: Clustering) -> Tensor:
    return torch.bincount(found.clusters, minlength=len(found.centres))
