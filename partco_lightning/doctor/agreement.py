"""Compares training steps with the CPU's in float32."""

from dataclasses import replace

import numpy as np

from partco_lightning.doctor.checks import Failed, Skipped, relative_error, within
from partco_lightning.doctor.children import Children
from partco_lightning.doctor.specimen import Specimen
from partco_lightning.doctor.training import Setup, Step, first_step

TOLERANCES = {"32-true": 1e-3, "16-mixed": 0.05, "bf16-mixed": 0.2}
_GPU_FLOAT32 = 0.01  # cuDNN embeds the patches in TF32, which has float16's 10 bits


class Reference:
    """Each method returns its finding in words. `take` comes first."""

    def __init__(self, specimen: Specimen) -> None:
        self.specimen = specimen
        self._step: Step | None = None

    def take(self) -> str:
        step = first_step(self.specimen, Setup())
        if not all(gradient.isfinite().all() and gradient.any() for gradient in step.gradients):
            raise Failed("a gradient is zero or not finite")
        self._step = step
        count = sum(map(len, step.gradients))
        return f"the reference: one PartCo-SimGCD step, loss {step.loss:.4f}, {count:,} gradients"

    def against_one_process(self, setup: Setup) -> str:
        return self._compare(setup, [first_step(self.specimen, setup)])

    def against_ranks(self, setup: Setup, ranks: Children) -> str:
        where = "NCCL on two GPUs" if setup.accelerator == "cuda" else "gloo on the CPU"
        return f"{self._compare(setup, ranks.results())}, {where}"

    def against_held_tokens(self, setup: Setup) -> str:
        from_disk = first_step(self.specimen, setup)
        held = first_step(self.specimen, replace(setup, tokens_on_device=True))
        if not held.held_tokens:
            raise Skipped("the device has no room for them")
        if not held.tokens.equal(from_disk.tokens):
            raise Failed("they differ from those on disk")
        return f"equal to those on disk, {self._compare(setup, [held])}"

    def _compare(self, setup: Setup, steps: list[Step]) -> str:
        """The worst module of the worst rank counts, so that a large gradient hides no other."""
        expected = self._step
        if expected is None:
            raise Skipped("there is no reference to compare with")
        losses = [relative_error(step.loss, expected.loss) for step in steps]
        gradients = [
            relative_error(*pair)
            for step in steps
            for pair in zip(step.gradients, expected.gradients, strict=True)
        ]
        least = _GPU_FLOAT32 if setup.accelerator == "cuda" else 0
        tolerance = max(TOLERANCES[setup.precision], least)
        return within(tolerance, loss=np.max(losses), gradients=np.max(gradients))
