"""What the part loss needs from a ViT, ours or anyone's."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor, nn

PatchFunction = Callable[[Tensor], Tensor]
"""Pixels, (images, 3, height, width), to patch features, (images, rows, columns, dim)."""


class PatchSource(Protocol):
    """Patch tokens of the step's forward pass, on request.

    Which patches the loss needs is known only after the host's step, from its logits. So a
    source keeps what it needs of the forward pass, and is asked afterwards. `rows` index the
    images of the first view. They and `mask` are on the CPU.

    Attributes:
        dim: Width of a token.
        saw_batch: Whether the ViT got the first view as the batch holds it. Set by `select`.
        passes_before: How many passes of the step came before the chosen one. Set by `select`.
    """

    dim: int
    saw_batch: bool
    passes_before: int

    def select(self, first_view: Tensor) -> slice:
        """Choose the pass that saw `first_view`, and say where its images lie in that pass."""

    def patch_tokens(self, rows: Tensor, mask: Tensor) -> Tensor:
        """Final tokens, (chosen, dim) in row order, where `mask`, (len(rows), patches), is true."""

    def release(self) -> None:
        """Forget the step's passes."""

    def close(self) -> None:
        """Leave the ViT as it was found."""

    def freeze(self) -> nn.Module:
        """A copy of the trainable part, for `frozen_tokens`."""

    def frozen_tokens(self, frozen: nn.Module, rows: Tensor) -> Tensor:
        """What the untrained ViT gives for those images, (len(rows), rows, columns, dim)."""

    def dense(self, pixels: Tensor) -> Tensor:
        """A `PatchFunction` with the present weights, outside any step."""
