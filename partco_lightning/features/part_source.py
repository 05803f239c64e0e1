"""In which features, and at which resolution, the parts are found."""

from dataclasses import dataclass, replace
from pathlib import Path

from partco_lightning.backbones import Backbone
from partco_lightning.backbones.seam import PatchFunction
from partco_lightning.errors import SettingError
from partco_lightning.features.part_maps import DenseFeatures, build_part_maps
from partco_lightning.features.pixels import PixelReader
from partco_lightning.features.views import Renderer
from partco_lightning.parts.labeller import LabellerSettings
from partco_lightning.parts.stored import PartMaps


@dataclass(frozen=True)
class PartSource:
    """By default the model's own patch tokens, at the size that it trains on."""

    backbone: str | None = None
    function: PatchFunction | None = None
    image_size: int | None = None

    def maps(
        self,
        own: DenseFeatures,
        settings: LabellerSettings,
        folder: Path,
        among: list[int] | None = None,
    ) -> PartMaps:
        """Maps on the grid of `own`, the model's features."""
        grid, size = own.grid(), own.pixels.renderer.size
        patch_size = size // grid[0]
        labelled_on = grid
        if self.image_size is not None:
            size = self.image_size
            if size % patch_size:
                raise SettingError(
                    "part_image_size", f"is {size}. Use a multiple of the patch size, {patch_size}."
                )
            labelled_on = (size // patch_size, size // patch_size)
        features = self._features(own, size, labelled_on[0])
        return build_part_maps(features, labelled_on, settings, folder, among).reduced_to(grid)

    def _features(self, own: DenseFeatures, size: int, patches_across: int) -> DenseFeatures:
        table, processor = own.pixels.table, own.processor
        if self.backbone is not None:
            other = Backbone(self.backbone, 0).to(processor.device)
            renderer = Renderer(patches_across * other.patch_size, other.mean, other.std)
            pixels = PixelReader(table, renderer)
            return DenseFeatures(other, other.dense, pixels, processor, attention=other.attention)
        if self.function is not None:
            pixels = PixelReader(table, Renderer(size))
            return DenseFeatures.of_function(self.function, pixels, processor)
        if size == own.pixels.renderer.size:
            return own
        larger = PixelReader(table, replace(own.pixels.renderer, size=size))
        return replace(own, pixels=larger, feed=None)
