"""Lists the images below a folder."""

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from partco_lightning.datasets.images import image_suffixes
from partco_lightning.errors import PartCoError

MAX_IMAGES = 2_000_000
_CLUTTER = {
    *("thumbs.db", "desktop.ini", "$recycle.bin", "recycler", "system volume information"),
    *("__macosx", "network trash folder", "temporary items", "lost+found"),
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "~snapshot"),
}


def list_images(root: Path) -> tuple[list[str], dict[str, str]]:
    """The sorted paths of the images below `root`, and why each other file is skipped."""
    if not root.is_dir():
        raise PartCoError(f"{root} is not a folder. Give the folder that holds the photographs.")
    paths, suffixes = [], image_suffixes()
    skipped: dict[str, str] = {}
    for path in _walk(root, skipped):
        if path.lower().endswith(suffixes):
            paths.append(path)
        else:
            skipped[path] = "not a supported kind of image"
        if len(paths) > MAX_IMAGES:
            raise PartCoError(f"{root} holds over {MAX_IMAGES:,} images. Choose a smaller folder.")
    if not paths:
        raise PartCoError(f"{root} holds no images, such as .jpg, .png or .tif files.")
    return sorted(paths), skipped


def _walk(root: Path, skipped: dict[str, str]) -> Iterator[str]:
    """Visible files, relative to `root`.

    Each folder is listed once. Links come last, so that a folder counts where it really is.
    """

    def refused(error: OSError) -> None:
        skipped[Path(error.filename).relative_to(root).as_posix()] = str(error.strerror)

    seen, starts = set(), deque([root])
    while starts:
        for folder, below, files in os.walk(starts.popleft(), onerror=refused):
            real, here = os.path.realpath(folder), Path(folder)
            if real in seen:
                below.clear()
                continue
            seen.add(real)
            below[:] = _visible(below)
            starts.extend(here / name for name in below if (here / name).is_symlink())
            yield from ((here.relative_to(root) / name).as_posix() for name in _visible(files))


def _visible(names: list[str]) -> list[str]:
    return sorted(n for n in names if not n.startswith(".") and n.lower() not in _CLUTTER)
