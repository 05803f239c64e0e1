"""Finds the configs that a command line names, and checks that they are YAML."""

from pathlib import Path
from typing import Any

import yaml

from partco_lightning.configs import CONFIGS
from partco_lightning.configs.reading import find_config, parse_config
from partco_lightning.errors import PartCoError

_FLAGS = ("--config", "-c")


def with_configs_found(args: list[str]) -> tuple[list[str], list[dict[str, Any]]]:
    """The arguments with each config's name replaced by its path, and what those configs hold."""
    found: list[str] = []
    contents = []
    for arg in args:
        if arg.startswith("--config="):
            found.append("--config")
            arg = arg.removeprefix("--config=")
        if found and found[-1] in _FLAGS:
            is_inline = arg.startswith("{")
            arg = arg if is_inline else str(find_config(arg, CONFIGS))
            contents.append(_read(arg, arg if is_inline else Path(arg).read_bytes()))
        found.append(arg)
    return found, contents


def _read(name: str, content: str | bytes) -> dict[str, Any]:
    config = parse_config(name, content, yaml.safe_load)
    if not isinstance(config, dict):
        raise PartCoError(f"The config {name} holds no settings. Write them as `key: value`.")
    return config
