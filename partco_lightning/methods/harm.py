"""Whether training made a sorting worse, by labels that it never saw."""

import math

from torch import Tensor

from partco_lightning.clustering.discoverer import Discoverer

_FEWEST_SPARED = 5
_MOST_LOSS = 1.5  # standard errors
_LEAST_HARM = 0.01


def did_harm(
    before: Tensor,
    after: Tensor,
    labels: Tensor,
    taught: Tensor,
    discoverer: Discoverer,
    groups: Tensor | None,
) -> bool | None:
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
    if is_spared.sum() < _FEWEST_SPARED:
        return None

    def chance_of_own_class(points: Tensor) -> Tensor:
        found = discoverer.find_centres(points, taught, groups).assign(points[is_spared])
        chances = discoverer.logits(found.points).softmax(dim=1)
        return chances.gather(1, labels[is_spared, None])[:, 0]

    gains = chance_of_own_class(after) - chance_of_own_class(before)
    standard_error = gains.std() / math.sqrt(len(gains))
    return bool(gains.mean() < min(-_MOST_LOSS * standard_error, -_LEAST_HARM))
