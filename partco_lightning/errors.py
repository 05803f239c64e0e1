"""The one error and the one warning that the package raises for a user's input."""

import warnings
from collections.abc import Collection


class PartCoError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class PartCoWarning(UserWarning):
    """The run goes on, but its result may not be what the user expects."""


def warn(message: str) -> None:
    warnings.warn(message, PartCoWarning, stacklevel=3)


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise PartCoError(f"{name} is {value!r}. Choose one of {', '.join(choices)}.")


def require_range(name: str, value: float, least: float, most: float = float("inf")) -> None:
    if not least <= value <= most or value == float("inf"):
        allowed = f"at least {least}" if most == float("inf") else f"{least} to {most}"
        raise PartCoError(f"{name} is {value}. Choose {allowed}.")


def require_format(what: str, found: int, newest: int) -> None:
    if found > newest:
        raise PartCoError(
            f"{what} has format {found}, and this release reads up to {newest}. "
            "Upgrade partco-lightning."
        )
