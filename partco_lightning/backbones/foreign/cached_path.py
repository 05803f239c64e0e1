"""Lets somebody else's ViT take cached tokens wherever it takes pixels.

Its own forward pass still runs, on one stand-in image and with the frozen blocks skipped. So
whatever follows the blocks stays its own code, and it returns what it always does.
"""

from __future__ import annotations

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor, nn

from partco_lightning.backbones.foreign.anatomy import first_item
from partco_lightning.backbones.foreign.layout import Layout
from partco_lightning.backbones.foreign.prefix import Prefix
from partco_lightning.backbones.last_block import LastBlock
from partco_lightning.backbones.plain_block import PlainBlock
from partco_lightning.errors import PartCoError
from partco_lightning.runtime import evaluating, full_precision, replacing_forward

_ATTRIBUTE = "partco_cached_path"
_ENTRANCES = ("forward", "forward_features")
_OF_EVERY_BLOCK = ("output_hidden_states", "output_attentions")
_CHECK_EVERY = 50  # steps; a check costs a pass of one image, and waits for a GPU
_MOST_DRIFT = 0.02


@dataclass
class CachedPass:
    """`last_block` is None where that block computes all its tokens."""

    tokens: Tensor
    layout: Layout
    last_block: LastBlock | None = None


class CachedPath:
    """The way from cached tokens through the ViT of `prefix`. `pixels` are a few of its images.

    Attributes:
        shortcut: The last block, if it is to compute only the tokens that are read.
        top_rows: For each cached view by its key, the first row of its first channel.
        running: The pass that is under way.
    """

    def __init__(self, prefix: Prefix, pixels: Tensor) -> None:
        self.prefix = prefix
        self.shortcut: PlainBlock | None = None
        self.top_rows: dict[bytes, Tensor] = {}
        self.running: CachedPass | None = None
        self._image = prefix.as_input(pixels[:1]).clone()
        self._its_tokens = self._tokens_now()
        self._own: dict[str, Callable[..., Any]] = {}
        self._steps = 0

    def install(self) -> None:
        """In place of an earlier path, whose views stay good if the weights are the same."""
        vit, earlier = self.prefix.vit, cached_path_of(self.prefix.vit)
        if earlier is None:
            self._own = {name: getattr(vit, name) for name in _ENTRANCES if hasattr(vit, name)}
        else:
            self._own = earlier._own
            self.top_rows.update(earlier.top_rows if earlier.is_current() else {})
        for name in self._own:
            setattr(vit, name, partial(self._enter, name))
        setattr(vit, _ATTRIBUTE, self)

    def is_current(self) -> bool:
        return relative_error(self._tokens_now(), self._its_tokens) < _MOST_DRIFT

    def top_rows_of(self, tokens: Tensor) -> Tensor:
        """As images of one channel and one row, (images, 1, 1, width)."""
        return torch.stack([self.top_rows[key] for key in view_keys(tokens)])[:, None, None]

    def run(
        self,
        forward: Callable[[Tensor], Any],
        tokens: Tensor,
        shortcut: PlainBlock | None,
        guarded: bool = False,
    ) -> Any:
        """What `forward` gives for the pixels of those `tokens`."""
        prefix = self.prefix
        self._image = prefix.as_input(self._image)
        self.running = running = CachedPass(tokens, prefix.layout)
        is_read_as_stored = shortcut is not None and len(prefix.tail) == 1
        entering = tokens if is_read_as_stored else tokens.to(self._image.dtype)

        def class_token_alone(given: Any, *_: Any, **__: Any) -> Any:
            assert shortcut is not None
            running.last_block = LastBlock(shortcut, prefix.layout.by_image(first_item(given)))
            first = running.last_block.class_token()
            others = torch.zeros_like(first, requires_grad=guarded)
            if guarded:
                others.register_hook(_refuse_gradient)
            return prefix.as_output(torch.stack([first, others], dim=1))

        with ExitStack() as replaced:
            replaced.callback(setattr, self, "running", None)
            replaced.enter_context(prefix.giving(entering))
            if shortcut is not None:
                replaced.enter_context(replacing_forward(prefix.tail[-1], class_token_alone))
            return forward(self._image)

    def _enter(self, name: str, *args: Any, **kwargs: Any) -> Any:
        own = self._own[name]
        keyword = next((key for key, value in kwargs.items() if isinstance(value, Tensor)), "")
        images = args[0] if args else kwargs.get(keyword)
        if not isinstance(images, Tensor) or images.ndim != 3:
            return own(*args, **kwargs)
        others = {key: value for key, value in kwargs.items() if value is not images}
        _refuse_arguments(args[1:], others)

        def forward(pixels: Tensor) -> Any:
            return own(pixels, *args[1:], **others) if args else own(**{keyword: pixels}, **others)

        if not torch.is_grad_enabled():  # nothing would tell if its patch tokens were read
            return self.run(forward, images, shortcut=None)
        is_checked = self._steps % _CHECK_EVERY < 2  # a step may pass each view on its own
        self._steps += 1
        if is_checked:
            self._check(images)
        return self.run(forward, images, self.shortcut, guarded=is_checked)

    def _check(self, tokens: Tensor) -> None:
        if tokens.requires_grad or not all(key in self.top_rows for key in view_keys(tokens)):
            raise PartCoError(
                "The ViT was given tokens that the cache does not hold. A step may join, split and "
                "move its views, but not flip, mix, normalise or prompt them. Do that in the "
                "dataset's transform, or train without the cache."
            )
        self.prefix.require_frozen(self._image)
        if not self.is_current():
            raise PartCoError(
                "The ViT's frozen weights have changed since its tokens were cached. Load them "
                "before you call cache_tokens."
            )

    def _tokens_now(self) -> Tensor:
        with evaluating(self.prefix.vit), full_precision(self.prefix.cutter.weight):
            return self.prefix(self._image).cpu()


def cached_path_of(vit: nn.Module) -> CachedPath | None:
    return vars(vit).get(_ATTRIBUTE)


def view_keys(tokens: Tensor) -> list[bytes]:
    """One for each view, (views, tokens, dim), and the same after a cast to any float format."""
    sample = tokens.detach()[:, :, :: max(1, tokens.shape[2] // 4)].to(torch.bfloat16)
    return [hashlib.sha256(row.tobytes()).digest() for row in sample.float().cpu().numpy()]


def relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = found.detach().double(), expected.detach().double()
    return float((found - expected).norm() / expected.norm().clamp_min(1e-30))


def _refuse_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    named = [name for name in _OF_EVERY_BLOCK if kwargs.get(name)]
    if named or any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
        raise PartCoError(
            f"The ViT was called with {named[0] if named else 'a second tensor, such as a mask'}, "
            "which the cached blocks cannot honour. Leave it out, or train without the cache."
        )


def _refuse_gradient(gradient: Tensor) -> None:
    if gradient.abs().sum() > 0:
        raise PartCoError(
            "Your loss reads more of the ViT than its class token, and the cached path computed "
            "that alone. Call cache_tokens with all_tokens=True."
        )
