"""Turns a checkpoint of an earlier format into the current one. docs/files.md lists them."""

from collections.abc import Collection
from typing import Any

import torch

KEY = "partco_lightning"

_MOVED = "moved_weights"


def upgrade(checkpoint: dict[str, Any]) -> None:
    """In place. A current checkpoint stays as it is."""
    if checkpoint[KEY]["format"] == 1:
        _from_format_1(checkpoint)


def drop_moved_weights(checkpoint: dict[str, Any], own: Collection[str]) -> None:
    """Format 1 kept the predictor among the host's weights. A host may use those names itself."""
    for name in set(checkpoint[KEY].pop(_MOVED, ())) - set(own):
        del checkpoint["state_dict"][name]


def split_off_adam(checkpoint: dict[str, Any], adam_group: dict[str, Any]) -> None:
    """Hyp-SimGCD once kept the weights that Adam moves among SGD's groups."""
    for saved in checkpoint.get("optimizer_states", ()):
        numbers = sorted(number for number, state in saved["state"].items() if "moment_1" in state)
        if not numbers:
            continue
        for group in saved["param_groups"]:
            group["params"] = [number for number in group["params"] if number not in numbers]
        saved["param_groups"].append({**adam_group, "params": numbers})
        for number in numbers:
            old = saved["state"][number]
            moments = {"exp_avg": old["moment_1"], "exp_avg_sq": old["moment_2"]}
            saved["state"][number] = {"step": torch.tensor(float(old["steps"])), **moments}


def _from_format_1(checkpoint: dict[str, Any]) -> None:
    """It had a section for each thing, beside Lightning's. The first release lacks most."""

    def take(name: str) -> Any:
        return _without_format(checkpoint.pop(f"partco_{name}", None))

    settings = checkpoint.get("hyper_parameters", {})
    if checkpoint[KEY]["host"].endswith(".Tuned") and not settings.get("clustering"):
        settings["clustering"] = "refined"  # its default then
    weights, findings, portrait = checkpoint["state_dict"], take("findings") or {}, take("portrait")
    whitening = {name: weights.get(f"whitening.{name}") for name in ("mean", "axes")}
    classes = take("members")
    if "centres" in weights and classes is None:
        classes = {
            "centres": weights["centres"],
            "whitening": None if whitening["axes"] is None else whitening,
            "stability": findings.get("rivals"),
        }
    has_trained = bool(checkpoint.get("global_step") or settings.get("init_from"))
    checkpoint[KEY] = {
        "format": 2,
        "model": {
            **_without_format(checkpoint[KEY]),
            "count_scores": take("estimate"),
            "early_stopping": findings.get("training"),
            "is_trained": has_trained and findings.get("training") in (None, "helped"),
        },
        "descriptor": {
            "zoom": take("zoom"),
            "is_fused": portrait is not None,
            "blocks": {"token": 1.0}
            | ({"hues": 1.0} if portrait and portrait["with_hues"] else {}),
            "groups": findings.get("bursts"),
        },
        "predictor": {"classes": classes, "ood": findings.get("familiarity")},
        _MOVED: list(weights.keys() & {"centres", "whitening.mean", "whitening.axes"}),
    }
    for name in ("epoch_state", "pseudo_labels", "config", "images", "maps", "untrained"):
        if (section := take(name)) is not None:
            checkpoint[KEY][name] = section


def _without_format(section: Any) -> Any:
    if not isinstance(section, dict):
        return section
    return {name: value for name, value in section.items() if name != "format"}
