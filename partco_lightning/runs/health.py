"""Signs that a run which ended well has learnt nothing of use."""

import torch

from partco_lightning.report.outcome import Outcome

_FEWEST_IMAGES = 20
_MOST_IN_ONE_CLASS = 0.9
_FEWEST_CLASSES_USED = 0.25
_LEAST_VARIANCE = 1e-6
_MOST_POINTS_LOST = 5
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
    used = int((sizes > 0).sum())
    if used <= _FEWEST_CLASSES_USED * min(record.num_classes, len(images.ids)):
        return [
            f"The run may have collapsed: the unlabelled images are in only {used} of the "
            f"{record.num_classes} classes. Unless they are that alike, do not trust it. {_ADVICE}"
        ]
    if images.features.var(dim=0).sum() < _LEAST_VARIANCE:
        return [f"The run has collapsed: all images have the same features. {_ADVICE}"]
    return []


def signs_of_harm(outcome: Outcome) -> list[str]:
    if outcome.findings.training == "harmed":
        return [
            "Training did harm: labelled images that it had not seen were sorted worse after it. "
            "It is undone, so this is the untrained answer."
        ]
    last, untrained = outcome.accuracy()["all"], (outcome.untrained or {}).get("all")
    if last is None or untrained is None or len(outcome.scored[0]) < _FEWEST_IMAGES:
        return []
    if untrained - last <= _MOST_POINTS_LOST:
        return []
    return [
        f"The run ended well below its untrained score: All is {last:.1f}, and k-means on its "
        f"starting features gave {untrained:.1f}. Try a lower --model.lr, or more epochs."
    ]
