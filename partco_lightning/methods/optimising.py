"""The optimiser and the schedule that the published hosts share."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_ADAM_DECAYS, _ADAM_EPSILON = (0.9, 0.999), 1e-8


def grouped_parameters(model: nn.Module, settings: Any, decay_biases: bool) -> list[dict[str, Any]]:
    """A group for each pair of rate and decay, the fastest first."""
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            scale = settings.backbone_lr_scale if name.startswith("backbone.") else 1
            decay = settings.weight_decay if parameter.ndim > 1 or decay_biases else 0
            groups.setdefault((settings.lr * scale, decay), []).append(parameter)
    return [
        {"params": groups[lr, decay], "lr": lr, "initial_lr": lr, "weight_decay": decay}
        for lr, decay in sorted(groups, reverse=True)
    ]


def sgd(groups: list[dict[str, Any]], fused: bool) -> torch.optim.SGD:
    optimiser = torch.optim.SGD(groups, momentum=_MOMENTUM, fused=fused)
    optimiser.register_step_pre_hook(_start_momentum_at_zero)
    return optimiser


class SGDWithAdam(torch.optim.SGD):
    """SGD, but for the parameters `by_adam`, which Adam moves at a constant rate, without decay.

    With two optimisers Lightning would need manual optimisation, which `PartCoCallback` refuses.
    """

    def __init__(self, groups: list[dict[str, Any]], by_adam: list[Tensor], adam_lr: float) -> None:
        super().__init__(groups, momentum=_MOMENTUM)
        self.by_adam, self.adam_lr = by_adam, adam_lr

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for parameter in self.by_adam:
            if parameter.grad is not None:
                self._adam_step(parameter, parameter.grad)
                parameter.grad = None  # so that SGD leaves it alone
        super().step()
        return loss

    @torch.no_grad()
    def _adam_step(self, parameter: Tensor, gradient: Tensor) -> None:
        state = self.state[parameter]
        state["steps"] = state.get("steps", 0) + 1
        moments = []
        for power, decay in enumerate(_ADAM_DECAYS, start=1):
            running = state.setdefault(f"moment_{power}", torch.zeros_like(parameter))
            running.lerp_(gradient**power, 1 - decay)
            moments.append(running / (1 - decay ** state["steps"]))
        mean, mean_square = moments
        parameter -= self.adam_lr * mean / (mean_square.sqrt() + _ADAM_EPSILON)


def cosine_scale(progress: float, final: float) -> float:
    """From 1 at the start of a run to `final` at its end."""
    cosine = (1 + math.cos(math.pi * min(progress, 1))) / 2
    return final + (1 - final) * cosine


def _start_momentum_at_zero(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    """Fused SGD leaves the momentum uninitialised if float16 overflows in its first step."""
    for group in optimiser.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None and "momentum_buffer" not in optimiser.state[parameter]:
                optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
