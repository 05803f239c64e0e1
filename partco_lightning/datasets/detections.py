"""A detector's boxes, from MegaDetector's JSON (https://lila.science/megadetector-output-format)."""

import json
from pathlib import Path
from typing import Any

from partco_lightning.datasets.given_labels import ImageFinder
from partco_lightning.errors import PartCoError, warn
from partco_lightning.runtime import say

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as shares of the image."""

_MOST_BYTES = 2 * 10**9
_USUAL_THRESHOLD = 0.2
_OVERHANG = 0.05  # detectors round, and let a box pass the edge
_ADVICE = "Give the JSON that MegaDetector's batch script or AddaxAI writes."


def read_detections(file: Path, root: Path, paths: list[str]) -> dict[int, Box | None]:
    """The surest box of each row that `file` lists, or None where the detector saw nothing."""
    entries, threshold = _content(file)
    finder = ImageFinder(root, paths)
    found: dict[int, Box | None] = {}
    for number, entry in enumerate(entries, 1):
        try:
            row = finder.row_of(entry["file"])
            if row is not None and entry.get("detections") is not None:  # else it failed there
                found[row] = _surest(entry["detections"], threshold)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise PartCoError(
                f"Image {number} in {file} is not as expected: {error!r}. {_ADVICE}"
            ) from error
    if not found:
        example = f", such as {entries[0]['file']!r}," if entries else ""
        raise PartCoError(
            f"None of the images that {file} lists{example} is in {root}. Run the detector on "
            f"that folder, so that its paths are like {paths[0]!r}."
        )
    boxes = sum(box is not None for box in found.values())
    say(f"{boxes:,} images have a box of confidence {threshold:g} or more.")
    if len(found) < len(paths):
        example = next(path for row, path in enumerate(paths) if row not in found)
        warn(
            f"{file} says nothing of {len(paths) - len(found):,} images, such as {example}. Their "
            "objects are found without it. If they have moved since, run the detector again."
        )
    return found


def _content(file: Path) -> tuple[list[Any], float]:
    """The entry of each image, and the confidence that the detector recommends."""
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise PartCoError(f"{file} is over the limit of 2 GB. Split the collection.")
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise PartCoError(f"Cannot read {file}: {error.strerror}. {_ADVICE}") from error
    except (ValueError, RecursionError) as error:
        raise PartCoError(f"{file} is no JSON in UTF-8: {error}. {_ADVICE}") from error
    if not isinstance(content, dict) or not isinstance(content.get("images"), list):
        raise PartCoError(f'{file} has no list "images". {_ADVICE}')
    try:
        threshold = float(content["info"]["detector_metadata"]["typical_detection_threshold"])
    except (KeyError, TypeError, ValueError):
        threshold = _USUAL_THRESHOLD
    return content["images"], threshold


def _surest(detections: list[dict[str, Any]], threshold: float) -> Box | None:
    sure = [detection for detection in detections if detection["conf"] >= threshold]
    if not sure:
        return None
    left, top, width, height = max(sure, key=lambda detection: detection["conf"])["bbox"]
    box = (left, top, left + width, top + height)
    if min(width, height) < 0 or not all(-_OVERHANG <= side <= 1 + _OVERHANG for side in box):
        raise ValueError("a bbox must be x, y, width and height, as shares of the image")
    return box
