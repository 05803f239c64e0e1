"""A ViT is recognised by its shape, not its class.

It has a convolution that cuts patches, a run of blocks that each hold an attention and a norm, and
perhaps a norm after them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn

from partco_lightning.errors import PartCoError

OTHER_SHAPES = (
    "For a ViT of another shape, pass patch_tokens=lambda vit, pixels: tokens of shape "
    "(images, rows, columns, dim)."
)
_ATTENTION = {"attn", "attention", "self_attn", "self_attention"}


class Anatomy(NamedTuple):
    """`tail` holds the blocks from the first that trains, or none if the whole ViT trains."""

    cutter: nn.Conv2d
    blocks: list[nn.Module]
    norm: nn.Module | None
    tail: list[nn.Module]


def dissect(vit: nn.Module) -> Anatomy:
    modules = list(vit.modules())
    blocks = [module for module in modules if _is_block(module)]
    cutter = next((module for module in modules if isinstance(module, nn.Conv2d)), None)
    if not blocks or cutter is None or cutter.stride != cutter.kernel_size:
        raise PartCoError(
            f"{type(vit).__name__} is no ViT that we recognise. PartCo needs patch tokens, so a "
            f"CNN will not do. {OTHER_SHAPES}"
        )
    blocks = [block for block in blocks if type(block) is type(blocks[0])]
    end_of_blocks = modules.index(list(blocks[-1].modules())[-1])
    norm = next((module for module in modules[end_of_blocks + 1 :] if _is_norm(module)), None)
    training = [_trains(block) for block in blocks]
    start = training.index(True) if any(training) else len(blocks) - 1
    all_trains = start == 0 or _trains(cutter)
    return Anatomy(cutter, blocks, norm, [] if all_trains else blocks[start:])


def first_item(output: Any) -> Any:
    """Blocks take and return their tokens alone, or in front of other things."""
    return output[0] if isinstance(output, (tuple, list)) else output


def _is_block(module: nn.Module) -> bool:
    children = dict(module.named_children())
    return bool(_ATTENTION & set(children)) and any(map(_is_norm, children.values()))


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
