"""Hosts by name. A checkpoint holds such a name, and looking one up imports nothing."""

from typing import Any

from partco_lightning.errors import PartCoError

_hosts: dict[str, Any] = {}


def register(host: type) -> None:
    """Under its name, and under its full path, which is what the first checkpoints hold."""
    _hosts[name_of(host)] = _hosts[f"{host.__module__}.{host.__qualname__}"] = host


def name_of(host: type) -> str:
    """The path by which it is imported."""
    is_built_in = host.__module__.startswith(f"{__package__}.")
    return f"{__package__ if is_built_in else host.__module__}.{host.__qualname__}"


def find_host(name: str, named_by_caller: type | None = None) -> Any:
    """`named_by_caller` serves if it has the same class name, since its file may have moved."""
    module, _, class_name = name.rpartition(".")
    if name in _hosts:
        return _hosts[name]
    if named_by_caller is not None and named_by_caller.__name__ == class_name:
        return named_by_caller
    namesakes = {host for host in _hosts.values() if host.__name__ == class_name}
    own = [host for host in namesakes if not host.__module__.startswith(f"{__package__}.")]
    if module == "__main__" and len(own) == 1:  # trained from a script, which is now imported
        return own[0]
    path = f"YOUR_FILE.{class_name}" if module == "__main__" else name
    raise PartCoError(
        f"The checkpoint's host is {name}, and we import nothing that a file names. If you trust "
        f"it, add --model {path} to the command, or import it first in Python."
    )
