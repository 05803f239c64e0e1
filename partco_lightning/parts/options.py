"""The settings that the module, the callback and the mixin share."""

from dataclasses import dataclass

from torch import Tensor, nn

from partco_lightning.backbones import Backbone
from partco_lightning.backbones.foreign import CalledViT, HookedViT, TokenFunction, unwrapped
from partco_lightning.backbones.seam import PatchSource
from partco_lightning.errors import require_choice, require_range
from partco_lightning.parts.labeller import KMeansLibrary, LabellerSettings, Order
from partco_lightning.parts.reading import BatchReader
from partco_lightning.parts.recipes import Recipe


@dataclass(frozen=True, kw_only=True)
class Options:
    """PartCo's settings.

    Args:
        weight: Scale of the part loss. 0 is the control, with the same views and batches.
        recipe: `release` is what the authors' code does, `paper` is equations 6-8.
        order: First-order parts, their sub-parts, or the mean of both losses.
        dim: Output size of the part head.
        unsupervised: Use pseudo-labels for unlabelled images, where there are logits.
        foreground_threshold: A patch is foreground above this, on a scale of 0 to 1.
        kmeans: The library that clusters the parts.
        read_batch: Maps any batch to `(views, labels, is_labelled)`.
        patch_tokens: For a ViT that is not recognised: maps `(vit, pixels)` to its patch tokens,
            (images, rows, columns, dim).
        token_dim: With `patch_tokens`, their width, if it is not that of the last LayerNorm.
    """

    weight: float = 1.0
    recipe: Recipe = "release"
    order: Order = "first"
    dim: int = 128
    unsupervised: bool = True
    foreground_threshold: float = 0.6
    kmeans: KMeansLibrary = "faiss"
    read_batch: BatchReader | None = None
    patch_tokens: TokenFunction | None = None
    token_dim: int | None = None

    def __post_init__(self) -> None:
        require_range("weight", self.weight, 0)
        require_choice("recipe", self.recipe, ("release", "paper"))
        require_choice("order", self.order, ("first", "second", "both"))
        require_range("dim", self.dim, 2, 65_536)
        require_range("foreground_threshold", self.foreground_threshold, 0, 1)
        require_choice("kmeans", self.kmeans, ("faiss", "torch"))

    @property
    def labeller(self) -> LabellerSettings:
        return LabellerSettings(float(self.foreground_threshold), self.kmeans)

    def open(self, vit: nn.Module) -> PatchSource:
        """Start watching `vit`. The caller closes the result."""
        vit = unwrapped(vit)
        if self.patch_tokens is not None:
            return CalledViT(vit, self.patch_tokens, self.token_dim)
        return vit if isinstance(vit, Backbone) else HookedViT(vit)

    def dense(self, vit: nn.Module, pixels: Tensor) -> Tensor:
        """Every final patch token of `vit`, which is left as it was found."""
        source = self.open(vit)
        try:
            return source.dense(pixels)
        finally:
            source.close()
