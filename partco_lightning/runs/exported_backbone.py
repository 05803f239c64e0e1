"""A run's trained backbone, as a folder that timm loads without this package."""

import json
import os
from pathlib import Path

from safetensors.torch import save

from partco_lightning.backbones import Backbone, to_timm
from partco_lightning.backbones.weights import Weights, below, load_strictly
from partco_lightning.errors import PartCoError
from partco_lightning.features.views import CROP_SHARE
from partco_lightning.files import write_whole
from partco_lightning.methods.record import read_checkpoint
from partco_lightning.runtime import say

_PROMPTS = "prompts.safetensors"
_ROUNDING, _MOST_DIFFERENCE = 1e-4, 0.05  # shares of the class token's norm


def export_backbone(run: str | Path, out: str | Path) -> Path:
    """Write the backbone for `timm.create_model(f"local-dir:{out}", pretrained=True)`.

    Args:
        run: A run's folder, or a checkpoint. Its host need not be importable.
        out: The folder to write to, which is returned. No file in it is replaced.
    """
    folder = Path(out).expanduser()
    checkpoint, record = read_checkpoint(run)
    state = checkpoint["state_dict"]
    backbone = Backbone(record.architecture, trainable_blocks=0)
    load_strictly(backbone, below("backbone.", state), run)
    config = to_timm.timm_config(backbone, record.image_size, CROP_SHARE)
    weights = to_timm.timm_weights(backbone, record.image_size)
    difference = to_timm.difference(backbone, config, weights)
    if not difference <= _MOST_DIFFERENCE:
        raise PartCoError(
            f"timm's {config['architecture']} does not give this backbone's class token, so "
            f"nothing was written. Use Embedder({str(run)!r}) for the run's features."
        )
    contents = {"model.safetensors": save(weights)}
    if "prompts.patterns" in state:
        contents[_PROMPTS] = save({"prompts": state["prompts.patterns"].sum(dim=0)})
    contents["config.json"] = json.dumps(config, indent=2).encode()  # last: timm starts from it
    _write_new(folder, contents)
    _say_what_differs(state, folder, difference)
    return folder


def _write_new(folder: Path, contents: dict[str, bytes]) -> None:
    """All of the files, or none."""
    if folder.is_file():
        raise PartCoError(f"{folder} is a file. Choose a folder with --out.")
    taken = [name for name in contents if os.path.lexists(folder / name)]
    if taken:
        raise PartCoError(f"{folder} already holds a {taken[0]}. Choose another folder with --out.")
    written = []
    try:
        for name, content in contents.items():
            write_whole(folder / name, content)
            written.append(folder / name)
    except BaseException:
        for path in written:
            path.unlink()
        raise


def _say_what_differs(state: Weights, folder: Path, difference: float) -> None:
    if "prompts.patterns" in state:
        say(
            "This run adds prompts to the pixels, and they are not in the backbone. For its "
            f"features, add the tensor in {folder / _PROMPTS} to each normalised image."
        )
    if below("pretrained.", state):
        say(
            "This run sorts by its trained and its pretrained class token together. The export "
            "gives the trained one. For the run's own features, use Embedder(RUN)."
        )
    if difference > _ROUNDING:
        say(
            "timm's norms have another epsilon than this backbone's. On a random image that "
            f"moves the class token by {difference:.2%} of its length."
        )
