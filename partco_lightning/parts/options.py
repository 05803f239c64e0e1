"""The settings that the module, the callback and the mixin share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, get_args

from torch import Tensor, nn

from partco_lightning.errors import PartCoError, require_choice, require_integer, require_range
from partco_lightning.kmeans.with_faiss import faiss_is_safe, has_faiss
from partco_lightning.parts.labeller import (
    MOST_GIVEN_PARTS,
    Foreground,
    LabellerSettings,
    Order,
    PartCount,
)
from partco_lightning.parts.logits import LogitsReader
from partco_lightning.parts.reading import BatchReader
from partco_lightning.parts.recipes import Recipe
from partco_lightning.vit.hooked import HookedViT
from partco_lightning.vit.patch_source import (
    PatchFunction,
    PatchSource,
    TokenFunction,
    TokenFunctionSource,
    unwrapped,
)

PYTHON_ONLY = {"read_batch", "read_logits", "maps", "patch_tokens", "token_dim"}


@dataclass(frozen=True)
class Options:
    """PartCo's settings.

    Args:
        weight: Scale of the part loss. 0 is the control, with the same views and batches.
        recipe: `release` is what the authors' code does, `paper` is equations 6-8. `anchor` is
            ours: it holds each part near its start, and reads no labels or logits.
        order: First-order parts, their sub-parts, or the mean of both losses.
        dim: Output size of the part head.
        unsupervised: Use pseudo-labels for unlabelled images, where there are logits.
        foreground_threshold: A patch is foreground above this, on a scale of 0 to 1.
        kmeans: The library that clusters the parts. `auto` is faiss on Linux, if it is installed.
        read_batch: Maps any batch to `(views, labels, is_labelled)`, or for `maps` to
            `(views, labels, ids, is_labelled)`.
        read_logits: The index or key of the logits in the head's output, or a function from that
            output to them. By default the last item of a tuple.
        maps: Stored maps of the whole images: a folder of the authors' PNGs, or anything that the
            batch's ids index, with a (rows, columns) array or a PNG's path for each.
        patch_tokens: For a ViT that is not recognised: maps `(vit, pixels)` to its patch tokens,
            (images, rows, columns, dim).
        token_dim: With `patch_tokens`, their width, if it is not that of the last LayerNorm.
        num_parts: How many parts to find. `auto` is the paper's rule, and `fine` gives about seven.
            1 is the foreground, the control for distinct parts.
        foreground: `component` is the paper's first principal component. `attention` checks that
            against the class token's attention, and finds small objects too.
        patches_per_part: Read only so many patches of each part, drawn anew in each step. It is
            quicker, and no longer the exact loss. By default all, or one for `anchor`.
    """

    weight: float = 1.0
    recipe: Recipe = "release"
    order: Order = "first"
    dim: int = 128
    unsupervised: bool = True
    foreground_threshold: float = 0.6
    kmeans: Literal["auto", "faiss", "torch"] = "auto"
    read_batch: BatchReader | None = None
    read_logits: LogitsReader | None = None
    maps: Any = None
    patch_tokens: TokenFunction | None = None
    token_dim: int | None = None
    num_parts: PartCount = "auto"
    foreground: Foreground = "component"
    patches_per_part: int | None = None

    def __post_init__(self) -> None:
        require_range("weight", self.weight, 0)
        require_choice("recipe", self.recipe, get_args(Recipe))
        require_choice("order", self.order, ("first", "second", "both"))
        require_range("dim", self.dim, 2, 65_536)
        require_range("foreground_threshold", self.foreground_threshold, 0, 1)
        require_choice("kmeans", self.kmeans, ("auto", "faiss", "torch"))
        require_choice("foreground", self.foreground, ("component", "attention"))
        if isinstance(self.num_parts, str):
            require_choice("num_parts", self.num_parts, ("auto", "fine"))
        else:
            require_integer("num_parts", self.num_parts, 1, MOST_GIVEN_PARTS)
        if self.patches_per_part is not None:
            require_integer("patches_per_part", self.patches_per_part, 1, 65_536)
        if self.kmeans == "faiss" and not has_faiss():
            raise PartCoError("kmeans is 'faiss', which is not installed. Choose torch or auto.")
        if self.maps is not None and self.order == "both":
            raise PartCoError("Stored maps hold one order. Choose the order first or second.")

    @property
    def labeller(self) -> LabellerSettings:
        with_faiss = self.kmeans == "faiss" or (self.kmeans == "auto" and faiss_is_safe())
        return LabellerSettings(
            foreground_threshold=float(self.foreground_threshold),
            kmeans="faiss" if with_faiss else "torch",
            num_parts=self.num_parts if isinstance(self.num_parts, str) else int(self.num_parts),
            foreground=self.foreground,
        )

    def open(self, vit: nn.Module) -> PatchSource:
        """Start watching `vit`. The caller closes the result."""
        vit = unwrapped(vit)
        if self.patch_tokens is not None:
            return TokenFunctionSource(vit, self.patch_tokens, self.token_dim)
        own_source = getattr(vit, "partco_source", None)
        return HookedViT(vit) if own_source is None else own_source()

    def request_maps(self, vit: nn.Module) -> PartRequest:
        def dense(pixels: Tensor) -> Tensor:
            source = self.open(vit)
            try:
                return source.dense(pixels)
            finally:
                source.close()

        return PartRequest(unwrapped(vit), dense, self.labeller, self.order)


@dataclass(frozen=True)
class PartRequest:
    """What a plug-in asks of `GCDDataModule`: maps from this ViT, with these settings."""

    backbone: nn.Module
    dense: PatchFunction
    settings: LabellerSettings
    order: Order
