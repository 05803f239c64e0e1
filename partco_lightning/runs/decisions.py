"""A person's decisions on a run: its answer, with the steps of its journal replayed."""

from pathlib import Path
from typing import Any

from partco_lightning.errors import PartCoError
from partco_lightning.runs.journal import Journal
from partco_lightning.runs.sorting import Answer, Sorting, Step

REVIEW_FOLDER = "review"


class Decisions:
    """Each change goes to disk first, so memory is never ahead of it.

    Attributes:
        sorting: The present state.
        revision: The number of changes so far, of which each undo is one.
        undos: The reverse of each step that stands, the latest last.
        redos: The steps that were undone, the latest last.
    """

    def __init__(self, run: Path, answer: Answer) -> None:
        self.sorting = Sorting(answer)
        self.revision = 0
        self.undos: list[Step] = []
        self.redos: list[Step] = []
        self._journal = Journal(run / REVIEW_FOLDER / "decisions.jsonl", answer.fingerprint())
        for line, entry in enumerate(self._journal.read(), 2):
            try:
                self._play(entry)
            except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
                raise self._journal.damaged(line) from error

    def take(self, step: Step) -> None:
        self._record({"do": "step", **step.as_json()})

    def undo(self) -> None:
        if not self.undos:
            raise PartCoError("There is nothing to undo.")
        self._record({"do": "undo"})

    def redo(self) -> None:
        if not self.redos:
            raise PartCoError("There is nothing to redo.")
        self._record({"do": "redo"})

    def _record(self, entry: dict[str, Any]) -> None:
        self._journal.append(entry)
        self._play(entry)

    def _play(self, entry: dict[str, Any]) -> None:
        if entry["do"] == "undo":
            self.redos.append(self.sorting.apply(self.undos.pop()))
        elif entry["do"] == "redo":
            self.undos.append(self.sorting.apply(self.redos.pop()))
        else:
            self.undos.append(self.sorting.apply(Step.from_json(entry)))
            self.redos.clear()
        self.revision += 1
