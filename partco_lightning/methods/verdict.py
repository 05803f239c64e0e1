"""Whether training made a sorting better, by labels that it never saw."""

import math
from typing import Literal

from torch import Tensor

from partco_lightning.clustering.discoverer import Discoverer

Verdict = Literal["helped", "no gain", "harmed"]

FEWEST_SPARED = 10
# Spare labels speak for the known classes alone, and a small gain there costs the new ones more.
_LEAST_CHANGE = 0.1
_STANDARD_ERRORS = 2


def judge_training(
    before: Tensor,
    after: Tensor,
    labels: Tensor,
    taught: Tensor,
    discoverer: Discoverer,
    groups: Tensor | None,
) -> Verdict | None:
    """None if too few labels were spared to tell.

    Args:
        before: The untrained features, (N, dim).
        after: The trained ones.
        labels: All visible labels, (N,).
        taught: Those that training saw.
        discoverer: Sorts both kinds of features, by `taught`.
        groups: Near copies, which count as one.
    """
    is_spared = (labels >= 0) & (taught < 0)
    if is_spared.sum() < FEWEST_SPARED:
        return None

    def chance_of_own_class(points: Tensor) -> Tensor:
        found = discoverer.find_centres(points, taught, groups).assign(points[is_spared])
        chances = discoverer.logits(found.points).softmax(dim=1)
        return chances.gather(1, labels[is_spared, None])[:, 0]

    gains = chance_of_own_class(after) - chance_of_own_class(before)
    standard_error = float(gains.std()) / math.sqrt(len(gains))
    gain = float(gains.mean())
    if abs(gain) < max(_STANDARD_ERRORS * standard_error, _LEAST_CHANGE):
        return "no gain"
    return "helped" if gain > 0 else "harmed"
