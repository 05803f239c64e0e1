"""Checks that every image decodes, and names each by its content.

Stores are keyed by these names, so a renamed or relabelled image keeps its tokens and a changed
one gets new ones. The answers are remembered by size and times, so a later run only stats files.
"""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import UnidentifiedImageError

from partco_lightning.data.images import UNREADABLE, open_image, reads_heic
from partco_lightning.data.store import KEY_BYTES, lock_for
from partco_lightning.data.table import ImageSource, Table
from partco_lightning.files import write_whole
from partco_lightning.runtime import progress

FORMAT = 1


def scan(table: Table, memo_file: Path) -> tuple[Table, dict[str, str]]:
    """The table with its keys, and the reason for each path that cannot be read."""
    with lock_for(memo_file), ThreadPoolExecutor() as pool:
        memo = _remembered(memo_file)
        found = pool.map(lambda image: _inspect(image, memo), table.images)
        stamps, keys, reasons = zip(*progress(found, "Checking images", len(table)), strict=True)
        good = {stamp: key for stamp, key in zip(stamps, keys, strict=True) if stamp}
        if good != memo:
            write_whole(memo_file, json.dumps({"format": FORMAT, "keys": good}))
    faults = {path: reason for path, reason in zip(table.paths, reasons, strict=True) if reason}
    return replace(table, keys=keys), faults


def _remembered(memo_file: Path) -> dict[str, str]:
    try:
        memo = json.loads(memo_file.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return memo["keys"] if memo.get("format") == FORMAT else {}


def _inspect(image: ImageSource, memo: dict[str, str]) -> tuple[str, str, str]:
    """The file's stamp, its key and its fault; each is empty where there is none."""
    if isinstance(image, np.ndarray):
        return "", hashlib.sha256(image.tobytes()).hexdigest()[: 2 * KEY_BYTES], ""
    try:
        status = image.stat()
        stamp = f"{image}|{status.st_size}|{status.st_mtime_ns}|{status.st_ctime_ns}"
        if stamp in memo:
            return stamp, memo[stamp], ""
        if status.st_size == 0:
            return "", "", "the file is empty"
        open_image(image, least_side=1)
        with image.open("rb") as file:
            return stamp, hashlib.file_digest(file, "sha256").hexdigest()[: 2 * KEY_BYTES], ""
    except FileNotFoundError:
        return "", "", "the file is missing"
    except UnidentifiedImageError:
        if image.suffix.lower() in (".heic", ".heif") and not reads_heic():
            return "", "", "HEIC needs the optional decoder: pip install pillow-heif"
        return "", "", "the file is not an image, or its header is damaged"
    except UNREADABLE as error:
        return "", "", str(error)
