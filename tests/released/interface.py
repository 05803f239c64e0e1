"""Lists what a program may rely on: exported names, their arguments, flags and config keys."""

import contextlib
import inspect
import io
import re

import yaml

import partco_lightning
from partco_lightning import methods
from partco_lightning.cli import CONFIGS, main

COMMANDS = ("fit", "validate", "test", "predict", "parts", "estimate-k", "discover")


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, p.default is inspect.Parameter.empty] for p in parameters]


def own_members(kind):
    """Without what it inherits from torch and Lightning."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("partco_lightning")]
    return sorted({name for base in ours for name in vars(base) if not name.startswith("_")})


def exported():
    found = {}
    for module in (partco_lightning, methods):
        for name in module.__all__:
            value = getattr(module, name)
            is_class = inspect.isclass(value)
            found[f"{module.__name__}.{name}"] = {
                "arguments": arguments(value.__init__ if is_class else value),
                "members": own_members(value) if is_class else [],
            }
    return found


def printed(*args):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main(args)
    return output.getvalue()


def flags(command):
    return sorted(set(re.findall(r"^  (?:-\w.*?, )?(--[\w.-]+)", printed(command, "--help"), re.M)))


def bundled_configs():
    return {path.name: yaml.safe_load(path.read_text()) for path in sorted(CONFIGS.glob("*.yaml"))}


def describe():
    return {
        "exported": exported(),
        "flags": {command: flags(command) for command in COMMANDS},
        "configs": bundled_configs(),
    }
