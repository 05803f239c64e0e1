"""What a person can decide. Each method gives the step for it, and changes nothing itself."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from partco_lightning.errors import PartCoError
from partco_lightning.review.names import NameRules
from partco_lightning.runs.sorting import Answer, Sorting, Status, Step

Rows = Sequence[int] | np.ndarray


class Edits:
    def __init__(self, answer: Answer, sorting: Sorting) -> None:
        self._sorting = sorting
        self._rules = NameRules(answer, sorting)

    def accept(self, rows: Rows) -> Step:
        """Vouch for the images, in the classes that they are in."""
        chosen = self._among(rows, [Status.UNDECIDED], "undecided")
        return self._step(f"Accepted {counted(chosen)}", chosen, Status.ACCEPTED)

    def withdraw(self, rows: Rows) -> Step:
        chosen = self._among(rows, [Status.ACCEPTED], "accepted")
        return self._step(f"Withdrew {counted(chosen)}", chosen, Status.UNDECIDED)

    def set_aside(self, rows: Rows) -> Step:
        chosen = self._among(rows, [Status.UNDECIDED, Status.ACCEPTED], "in a class")
        return self._step(f"Set {counted(chosen)} aside", chosen, Status.ASIDE)

    def put_back(self, rows: Rows) -> Step:
        chosen = self._among(rows, [Status.ASIDE], "set aside")
        return self._step(f"Put {counted(chosen)} back", chosen, Status.UNDECIDED)

    def move(self, rows: Rows, target: int) -> Step:
        chosen = self.checked_rows(rows)
        title = f"Moved {counted(chosen)} to {self._called(target)}"
        return self._step(title, chosen, Status.ACCEPTED, target)

    def make_class(self, rows: Rows, name: str = "") -> Step:
        """Without a name it gets a placeholder."""
        chosen, number = self.checked_rows(rows), self._sorting.next_class
        label = self._rules.checked(name) if name.strip() else None
        title = f"Made “{label or self._sorting.name_of(number)}” of {counted(chosen)}"
        return replace(self._step(title, chosen, Status.ACCEPTED, number), names={number: label})

    def name(self, number: int, name: str, accept: bool = False) -> Step:
        """With `accept`, vouch for all its images too."""
        before, label = self._called(number), self._rules.checked(name, number)
        rows = self._sorting.members(number) if accept else np.zeros(0, dtype=np.int64)
        title = f"Named {before} “{label}”" + (f" and accepted {counted(rows)}" if accept else "")
        return replace(self._step(title, rows, Status.ACCEPTED), names={number: label})

    def remove_name(self, number: int) -> Step:
        title = f"Removed the name {self._called(number)}"
        nothing = self._step(title, np.zeros(0, dtype=np.int64), Status.ACCEPTED)
        return replace(nothing, names={number: None})

    def answer(self, row: int, name: str) -> Step:
        """Say what one image is. A new name goes to its class, if nobody has touched that."""
        rows, sorting = self.checked_rows([row]), self._sorting
        owner = self._rules.owner_of(name)
        if owner is not None:
            return self.move(rows, owner)
        number, label = int(sorting.classes[row]), self._rules.checked(name)
        if number in sorting.names or self._has_accepted(sorting.members(number)):
            return self.make_class(rows, label)
        title = f"Named “{sorting.name_of(number)}” “{label}” and accepted 1 image"
        return replace(self._step(title, rows, Status.ACCEPTED), names={number: label})

    def merge(self, number: int, target: int) -> Step:
        """A name outlives a placeholder. Each side gets accepted images, which hold it there."""
        sorting = self._sorting
        if number == target:
            raise PartCoError("A class cannot be merged with itself. Choose another.")
        if number in sorting.names and target not in sorting.names:
            number, target = target, number
        title = f"Merged {self._called(number)} into {self._called(target)}"
        status = sorting.status.copy()
        for side in (number, target):
            members = sorting.members(side)
            if side not in sorting.names or not self._has_accepted(members):
                status[members] = Status.ACCEPTED
        rows = np.flatnonzero((sorting.classes == number) | (status != sorting.status))
        return Step(title, rows, np.full(len(rows), target), status[rows], {number: None})

    def split(self, number: int, rows: Rows, name: str = "") -> Step:
        """`rows` leave for a new class. The rest of an unnamed class is accepted, to stay apart."""
        sorting, called = self._sorting, self._called(number)
        leaving, members = self.make_class(rows, name), sorting.members(number)
        staying = np.setdiff1d(members, leaving.rows)
        if not len(staying) or not np.isin(leaving.rows, members).all():
            raise PartCoError(f"A split takes some of the images of {called}, and leaves some.")
        held = staying[:0] if number in sorting.names else staying
        both = np.concatenate([leaving.rows, held])
        step = self._step(f"Split {counted(leaving.rows)} off {called}", both, Status.ACCEPTED)
        step.classes[: len(leaving.rows)] = leaving.classes
        return replace(step, names=leaving.names)

    def checked_rows(self, rows: Rows) -> np.ndarray:
        """Sorted, and each once."""
        if not len(rows):
            raise PartCoError("No image is selected. Select some first.")
        if min(rows) < 0 or max(rows) >= len(self._sorting):
            raise PartCoError(f"This run's images are numbered 0 to {len(self._sorting) - 1:,}.")
        return np.unique(np.asarray(rows, dtype=np.int64))

    def _among(self, rows: Rows, allowed: list[Status], described: str) -> np.ndarray:
        chosen = self.checked_rows(rows)
        chosen = chosen[np.isin(self._sorting.status[chosen], allowed)]
        if not len(chosen):
            raise PartCoError(f"None of those images is {described}, so nothing changed.")
        return chosen

    def _called(self, number: int) -> str:
        if number not in self._sorting.living():
            raise PartCoError(f"There is no class number {number}. Choose another.")
        return f"“{self._sorting.name_of(number)}”"

    def _has_accepted(self, rows: np.ndarray) -> bool:
        return bool((self._sorting.status[rows] == Status.ACCEPTED).any())

    def _step(self, title: str, rows: np.ndarray, status: Status, to: int | None = None) -> Step:
        classes = self._sorting.classes[rows] if to is None else np.full(len(rows), to)
        return Step(title, rows, classes, np.full(len(rows), status, dtype=np.int8))


def counted(rows: np.ndarray) -> str:
    return "1 image" if len(rows) == 1 else f"{len(rows):,} images"
