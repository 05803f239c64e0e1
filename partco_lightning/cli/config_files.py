"""Finds the configs that a command line names, and checks that they are YAML."""

from pathlib import Path
from typing import Any

import yaml

from partco_lightning.configs import CONFIGS
from partco_lightning.errors import PartCoError

_MAX_BYTES = 1_000_000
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
            arg = arg if is_inline else str(_find(arg))
            contents.append(_read(arg, arg if is_inline else Path(arg).read_bytes()))
        found.append(arg)
    return found, contents


def _find(name: str) -> Path:
    """The file if there is one, or else the bundled config."""
    path = Path(name).expanduser()
    if not path.is_file():
        path = CONFIGS / f"{name.removesuffix('.yaml')}.yaml"
    if not path.is_file():
        bundled = ", ".join(sorted(found.name for found in CONFIGS.glob("*.yaml")))
        raise PartCoError(f"The config {name} is neither a file nor one of ours: {bundled}.")
    if path.stat().st_size > _MAX_BYTES:
        raise PartCoError(f"{path} is over the limit of 1 MB for a config. Give the YAML file.")
    return path


def _read(name: str, content: str | bytes) -> dict[str, Any]:
    try:
        text = content if isinstance(content, str) else content.decode("utf-8-sig")
        config = yaml.safe_load(text)
    except UnicodeDecodeError as error:
        raise PartCoError(f"The config {name} is not UTF-8 text. Save it as that.") from error
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or getattr(error, "reason", error)
        raise PartCoError(
            f"The config {name} is not valid YAML{place}: {problem}. Check its quotes and "
            "brackets, and indent with spaces."
        ) from error
    if config is not None and not isinstance(config, dict):
        raise PartCoError(f"The config {name} holds no settings. Write them as `key: value`.")
    return config or {}
