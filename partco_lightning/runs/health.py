"""Signs that a run which ended well has learnt nothing of use."""

import torch

from partco_lightning.report.outcome import Outcome

_FEWEST_IMAGES = 20
_MOST_IN_ONE_CLASS = 0.9
_LEAST_VARIANCE = 1e-6
_ADVICE = "Lower the learning rate, and compare with a run of no epochs."


def signs_of_collapse(outcome: Outcome) -> list[str]:
    images, record = outcome.unlabelled, outcome.record
    if len(images.ids) < _FEWEST_IMAGES or record.num_classes == 1:
        return []
    sizes = torch.bincount(images.clusters)
    share, name = int(sizes.max()) / len(images.ids), record.names[int(sizes.argmax())]
    if share >= _MOST_IN_ONE_CLASS:
        return [
            f"The run may have collapsed: {share:.0%} of the unlabelled images are in one class, "
            f"{name}. Unless they are that alike, do not trust it. {_ADVICE}"
        ]
    if images.features.var(dim=0).sum() < _LEAST_VARIANCE:
        return [f"The run has collapsed: all images have the same features. {_ADVICE}"]
    return []
