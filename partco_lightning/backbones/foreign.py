"""Patch tokens of somebody else's ViT, caught by hooks during its own forward pass.

A ViT is recognised by its shape, not its class: a convolution that cuts patches, a run of blocks
that each hold an attention and a norm, and perhaps a norm after them. The patches are the last
rows x columns tokens, whatever class and register tokens come before.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from partco_lightning.errors import PartCoError

TokenFunction = Callable[[nn.Module, Tensor], Tensor]
"""A ViT and pixels to its final patch tokens, (images, rows, columns, dim)."""

_ATTENTION = {"attn", "attention", "self_attn", "self_attention"}
_MOST_PASSES = 8
_UNKNOWN = (
    "PartCo needs a ViT's patch tokens, so a CNN will not do. For a ViT of another shape, pass "
    "patch_tokens=lambda vit, pixels: tokens of shape (images, rows, columns, dim)."
)


@dataclass(eq=False)
class _Pass:
    """What one forward pass left behind."""

    pixels: Tensor
    tokens: Any = None
    normed: bool = False
    block_inputs: list[tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def _first(output: Any) -> Any:
    """Blocks return their tokens alone, or in front of other things."""
    return output[0] if isinstance(output, tuple | list) else output


def unwrapped(vit: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s or DDP's wrapper."""
    if isinstance(vit, nn.parallel.DistributedDataParallel):
        vit = vit.module
    return getattr(vit, "_orig_mod", vit)


class HookedViT:
    """A `PatchSource` that watches a ViT. It changes nothing in it, and `close` unhooks it."""

    def __init__(self, vit: nn.Module) -> None:
        self.vit = unwrapped(vit)
        modules = list(self.vit.modules())
        blocks = [
            module
            for module in modules
            if _ATTENTION & {name for name, _ in module.named_children()}
            and any(_is_norm(child) for child in module.children())
        ]
        convolutions = [module for module in modules if isinstance(module, nn.Conv2d)]
        if not blocks or not convolutions or convolutions[0].stride != convolutions[0].kernel_size:
            raise PartCoError(f"{type(self.vit).__name__} is no ViT that we recognise. {_UNKNOWN}")
        self._cutter = convolutions[0]
        self._blocks = [block for block in blocks if type(block) is type(blocks[0])]
        after = modules[modules.index(list(self._blocks[-1].modules())[-1]) + 1 :]
        self._norm = next((module for module in after if _is_norm(module)), None)
        self._passes: list[_Pass] = []
        self._chosen: tuple[_Pass, slice] | None = None
        self._hooks: list[RemovableHandle] = []
        self._watch_all = self._watching = False
        self.dim, self.saw_batch, self.passes_before = self._cutter.out_channels, True, 0
        training = [any(p.requires_grad for p in block.parameters()) for block in self._blocks]
        start = training.index(True) if any(training) else len(training) - 1
        embeddings_train = start == 0 or any(p.requires_grad for p in self._cutter.parameters())
        self._tail = [] if embeddings_train else self._blocks[start:]
        self._hook()

    def _hook(self) -> None:
        self._hooks = [
            self._cutter.register_forward_pre_hook(self._saw_pixels),
            self._blocks[-1].register_forward_hook(self._saw_last_block),
            *(b.register_forward_pre_hook(self._saw_block, with_kwargs=True) for b in self._tail),
        ]
        if self._norm is not None:
            self._hooks.append(self._norm.register_forward_hook(self._saw_norm))

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def close(self) -> None:
        self._unhook()
        self.release()

    def select(self, first_view: Tensor) -> slice:
        found = _locate(self._passes, first_view)
        self.saw_batch = found is not None
        # A host that augments inside its step shows other pixels. Take its first ones.
        chosen, rows = self._chosen = found or (self._passes[0], slice(len(first_view)))
        self._patches(chosen, chosen.tokens)
        self.passes_before = self._passes.index(chosen)
        return rows

    def patch_tokens(self, rows: Tensor, mask: Tensor) -> Tensor:
        assert self._chosen is not None
        chosen, first_view = self._chosen
        return self._patches(chosen, chosen.tokens).flatten(1, 2)[first_view][rows][mask]

    def release(self) -> None:
        self._passes, self._chosen, self._watching = [], None, False

    def freeze(self) -> nn.Module:
        self._unhook()  # or the copy would carry the hooks
        parts = (
            nn.ModuleList([*self._tail, self._norm or nn.Identity()]) if self._tail else self.vit
        )
        frozen = copy.deepcopy(parts).requires_grad_(False)
        self._hook()
        return frozen

    def frozen_tokens(self, frozen: Any, rows: Tensor) -> Tensor:
        assert self._chosen is not None
        chosen, first_view = self._chosen
        rows = torch.arange(len(chosen.pixels), device=rows.device)[first_view][rows]
        if not self._tail:
            watcher = HookedViT(frozen)
            tokens = watcher.dense(chosen.pixels[rows])
            watcher.close()
            return tokens
        entering = chosen.block_inputs[0][0][0]
        tokens = _first(entering)[rows]
        for block, (args, kwargs) in zip(frozen[:-1], chosen.block_inputs, strict=True):
            given = [tokens] if isinstance(entering, list) else tokens
            tokens = _first(block(given, *args[1:], **kwargs))
        return self._patches(chosen, frozen[-1](tokens) if chosen.normed else tokens)

    def dense(self, pixels: Tensor) -> Tensor:
        kept, self._passes, self._watch_all = self._passes, [], True
        try:
            self.vit.forward(pixels)  # past any compiled version, which may not see new hooks
            return self._patches(self._passes[-1], self._passes[-1].tokens)
        finally:
            self._passes, self._watch_all, self._watching = kept, False, False

    def _patches(self, seen: _Pass, tokens: Any) -> Tensor:
        height, width = self._cutter.stride
        grid = (seen.pixels.shape[2] // height, seen.pixels.shape[3] // width)
        if (
            not isinstance(tokens, Tensor)
            or tokens.ndim != 3
            or tokens.shape[1] < grid[0] * grid[1]
        ):
            raise PartCoError(
                f"The last block gave {getattr(tokens, 'shape', tokens)}, not a token for each of "
                f"{grid[0]}x{grid[1]} patches. Switch off any dropping of patches. {_UNKNOWN}"
            )
        return tokens[:, -grid[0] * grid[1] :].unflatten(1, grid)

    def _saw_pixels(self, _: nn.Module, args: tuple[Tensor]) -> None:
        self._watching = self._watch_all or torch.is_grad_enabled()
        if self._watching:
            self._passes = [*self._passes[1 - _MOST_PASSES :], _Pass(args[0])]

    def _saw_block(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._watching:
            self._passes[-1].block_inputs.append((args, dict(kwargs)))

    def _saw_last_block(self, _: nn.Module, args: Any, output: Any) -> None:
        if self._watching:
            self._passes[-1].tokens = _first(output)

    def _saw_norm(self, _: nn.Module, args: Any, output: Tensor) -> None:
        """Only a norm over all tokens counts; CLIP's covers the class token alone."""
        if self._watching and output.shape == getattr(self._passes[-1].tokens, "shape", None):
            self._passes[-1].tokens, self._passes[-1].normed = output, True


def _locate(passes: list[_Pass], first_view: Tensor) -> tuple[_Pass, slice] | None:
    """Find the first view by its pixels: in a pass of its own, in front, behind or interleaved."""
    count = len(first_view)
    if not passes or len(passes[0].pixels) < count:
        raise PartCoError(
            f"The backbone did not see the {count} images of the first view with gradients in this "
            "step. Name the submodule that training_step runs, and check read_batch."
        )
    sparse = partial(_sparse, like=first_view)
    for seen in reversed(passes):
        for rows in (slice(count), slice(count, 2 * count), slice(0, 2 * count, 2)):
            if torch.equal(sparse(seen.pixels[rows]), sparse(first_view)):
                return seen, rows
    return None


def _sparse(pixels: Tensor, like: Tensor) -> Tensor:
    return pixels[..., ::5, ::7].to(like.device, torch.bfloat16)


class CalledViT:
    """A `PatchSource` for a ViT that we do not recognise. It costs a second forward pass."""

    def __init__(self, vit: nn.Module, function: TokenFunction, dim: int | None) -> None:
        self.vit, self._function = unwrapped(vit), function
        self._pixels = torch.empty(0)
        norms = [m.normalized_shape[-1] for m in vit.modules() if isinstance(m, nn.LayerNorm)]
        if dim is None and not norms:
            raise PartCoError("The ViT has no LayerNorm that tells its width. Pass token_dim.")
        self.dim, self.saw_batch, self.passes_before = dim or norms[-1], True, 0

    def close(self) -> None:
        self.release()

    def select(self, first_view: Tensor) -> slice:
        self._pixels = first_view.to(next(self.vit.parameters()).device)
        return slice(len(first_view))

    def patch_tokens(self, rows: Tensor, mask: Tensor) -> Tensor:
        if not len(rows):
            return self._pixels.new_zeros(0, self.dim)
        return self._call(self.vit, self._pixels[rows]).flatten(1, 2)[mask]

    def release(self) -> None:
        self._pixels = torch.empty(0)

    def freeze(self) -> nn.Module:
        return copy.deepcopy(self.vit).requires_grad_(False)

    def frozen_tokens(self, frozen: nn.Module, rows: Tensor) -> Tensor:
        return self._call(frozen, self._pixels[rows])

    def dense(self, pixels: Tensor) -> Tensor:
        return self._call(self.vit, pixels)

    def _call(self, vit: nn.Module, pixels: Tensor) -> Tensor:
        tokens = self._function(vit, pixels)
        if not isinstance(tokens, Tensor) or tokens.ndim != 4 or len(tokens) != len(pixels):
            raise PartCoError(
                "patch_tokens must return a tensor of shape (images, rows, columns, dim), but "
                f"{len(pixels)} images gave {getattr(tokens, 'shape', type(tokens))}."
            )
        if tokens.shape[3] != self.dim:
            raise PartCoError(
                f"patch_tokens gave tokens of width {tokens.shape[3]}, not {self.dim}. "
                f"Pass token_dim={tokens.shape[3]}."
            )
        return tokens
