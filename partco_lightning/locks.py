"""File locks, by which processes share work. The system releases one if its holder is killed."""

import sys
from pathlib import Path

from filelock import BaseFileLock, FileLock

from partco_lightning.errors import PartCoError


def lock_for(path: Path) -> BaseFileLock:
    """The lock that guards `path`, a file in a cache."""
    lock_file = path.with_suffix(".lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock_file.touch()
    except OSError as error:
        raise PartCoError(
            f"Cannot write in {path.parent}: {error.strerror}. Free some space there, or choose "
            "another folder with --data.cache_dir."
        ) from error
    if not can_lock(path.parent):
        raise PartCoError(
            f"The file system of {path.parent} has no file locks (flock), which processes need to "
            "share it. Choose a folder on a local disk with --data.cache_dir."
        )
    return FileLock(lock_file)


def can_lock(folder: Path) -> bool:
    """Some clusters mount their storage without `flock`, where filelock may wait for ever."""
    if sys.platform == "win32":
        return True
    import fcntl

    with (folder / ".lock").open("a+") as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            return False
    return True
