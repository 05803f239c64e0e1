"""What a check is, and how its outcome is reported."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass

from torch import Tensor

from partco_lightning.errors import PartCoError


class Skipped(Exception):
    """This machine does not have the path."""


class Doubtful(Exception):
    """Worth a warning, though no answer was wrong."""


class Failed(Exception):
    """The path gave a wrong answer, or none."""


@dataclass(frozen=True)
class Check:
    """`measure` returns what it found, in words. `obstacle` is why it cannot run here."""

    name: str
    measure: Callable[[], str]
    remedy: str
    obstacle: str | None = None

    def passes(self) -> bool:
        """Run it and print its line. A skip or a warning passes."""
        try:
            if self.obstacle:
                raise Skipped(self.obstacle)
            finding = self.measure()
        except Skipped as reason:
            _report("skipped", self.name, str(reason))
        except Doubtful as doubt:
            _report("warning", self.name, str(doubt))
        except Exception as error:
            _report("FAILED", self.name, f"{_in_one_line(error)}. {self.remedy}")
            return False
        else:
            _report("ok", self.name, finding)
        return True


def run_all(checks: Sequence[Check]) -> None:
    failed = [check for check in checks if not check.passes()]
    if failed:
        remedies = "".join(f"\n  {check.name}: {check.remedy}" for check in failed)
        raise PartCoError(f"{len(failed)} of the checks failed.{remedies}")


def _report(status: str, name: str, finding: str) -> None:
    print(f"{status:<8}{name:<22}{finding}", flush=True)


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())


def within(tolerance: float, **errors: float) -> str:
    """The errors in words, if all are within the tolerance. NaN is not."""
    listed = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    finding = f"error of {listed} (tolerance {tolerance:g})"
    if not all(error <= tolerance for error in errors.values()):
        raise Failed(finding)
    return finding


@contextmanager
def silence() -> Iterator[None]:
    """Without Lightning's notes, our own, or progress bars."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def _in_one_line(error: Exception) -> str:
    kind = "" if isinstance(error, Failed) else f"{type(error).__name__}: "
    return kind + " ".join(str(error).split()).rstrip(".")
