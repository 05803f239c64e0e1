"""One run under review, without a server."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from partco_lightning.errors import PartCoError
from partco_lightning.results.decisions import REVIEW_FOLDER, Decisions, Status, Step, review_lock
from partco_lightning.results.folder import register
from partco_lightning.results.journal import WriteFailed
from partco_lightning.results.labels_file import LabelsFile
from partco_lightning.review.collection import Collection
from partco_lightning.review.edits import Edits
from partco_lightning.review.learning import Lesson, import_libraries, leaving_half
from partco_lightning.review.measures import Measures

_NOT_TAKEN_IN = "Your changes to labels.csv are not taken in."


class Outdated(PartCoError):
    """The decisions have changed since the caller last saw them."""

    def __init__(self) -> None:
        super().__init__(
            "The review has changed meanwhile, as by another tab or labels.csv, so this was not "
            "done. Look at it again, and then repeat it."
        )


class Review:
    """Keeps the journal, the measures and `labels.csv` in step. Threads may share it.

    ```python
    with Review("RUN") as review:
        for row in review.questions(10):
            review.take(review.edits.answer(row, truth[row]))
        review.learn()
        names = review.labelling.image_names()
    ```

    Attributes:
        lock: Held by whoever reads or changes `labelling`.
        read_only: Why nothing can be saved, or else empty.
        labels_note: What the person should know of `labels.csv`, or else empty.
        known: The classes that had their names when the run was made.
        tickets: Of the latest requests that were done, for a page that got no reply.
    """

    def __init__(self, run: str | Path, root: str | Path | None = None) -> None:
        self.collection = Collection(run, root)
        self.lock = threading.RLock()
        self.read_only = self.labels_note = ""
        self.tickets: deque[str] = deque(maxlen=20)
        folder, predictions = self.collection.folder, self.collection.predictions
        with ExitStack() as claims:
            self._claim(claims)
            self.decisions = Decisions(folder, predictions)
            self.labelling = self.decisions.labelling
            self.known = set(self.decisions.at(0).names)
            self.edits = Edits(predictions, self.labelling)
            self.measures = Measures(self.collection.points, self.labelling)
            self.labels_file = LabelsFile(folder)
            self.take_in_edits()
            if self.decisions.revision and not self.read_only:  # a kill may have left it behind
                self._write_labels(displace=False)
            if self.collection.dataset == "folder":
                register(folder, self.collection.root)
            self._claims = claims.pop_all()

    def __enter__(self) -> "Review":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._claims.close()

    def take_in_edits(self) -> None:
        """Of `labels.csv`, as one decision."""
        with self.lock:
            try:
                step = self.labels_file.edits(self.decisions, self.collection.root)
            except PartCoError as error:
                self.labels_note = f"{_NOT_TAKEN_IN} {error}"
                return
            if self.labels_note.startswith(_NOT_TAKEN_IN):
                self.labels_note = ""
            if step is not None:
                (self.decisions.assume if self.read_only else self.decisions.take)(step)
                self.measures.update()
                self.labels_note = f"{step.title}."

    @contextmanager
    def at(self, revision: int) -> Iterator[None]:
        """Holds the lock, for a caller who has seen every decision up to now."""
        with self.lock:
            self.take_in_edits()
            if revision != self.decisions.revision:
                raise Outdated
            yield

    def take(self, step: Step) -> None:
        self._change(lambda: self.decisions.take(step))

    def undo(self) -> None:
        self._change(self.decisions.undo)

    def redo(self) -> None:
        self._change(self.decisions.redo)

    def learn(self, num_classes: int | None = None, revision: int | None = None) -> Step:
        """Sort the undecided images again, by default into as many classes as they seem to be."""
        self._require_writable()
        revision = self.decisions.revision if revision is None else revision
        with self.at(revision):
            lesson = Lesson.of(self.labelling, self.measures)
        images = self.collection
        step = lesson.learn(images.points, images.bursts(), num_classes, images.is_trained())
        with self.at(revision):
            if len(step.rows):
                self.take(step)
        return step

    def questions(self, count: int) -> list[int]:
        """Up to `count` undecided rows, those whose answers would teach most first."""
        import_libraries()
        from partco_lightning.review.questions import most_instructive

        with self.lock:
            rows = self.labelling.in_play()
            is_decided = self.labelling.status[rows] == Status.ACCEPTED
            if is_decided.all():
                return []
            certainty = np.where(is_decided, 1, self.measures.certainty(rows))
        points = self.collection.points[rows]
        return rows[most_instructive(points, certainty, is_decided, count)].tolist()

    def division(self, number: int) -> tuple[list[int], list[int]]:
        """A suggested split of a class: the rows that stay, and those that leave."""
        with self.lock:
            members = self.labelling.members(number)
            members = members[np.argsort(-self.measures.typicality(members), kind="stable")]
            joined = self._joined(number, members)
        leaves = leaving_half(self.collection.points[members], joined)
        return members[~leaves].tolist(), members[leaves].tolist()

    def _joined(self, number: int, members: np.ndarray) -> np.ndarray:
        """Orders a class's images by when they were accepted in it. The undecided come last."""
        # An earlier run's decisions have no order here, but given labels came before them all.
        given = np.array(self.collection.given_labels(members))
        first_names = [self.collection.predictions.names[row] for row in members.tolist()]
        joined = np.zeros(len(self.labelling))
        joined[members] = np.select([given == first_names, given != ""], [-2, -1])
        for time, before in enumerate(self.decisions.undos, 1):
            was_in = before.status == Status.ACCEPTED
            was_in |= (before.status == Status.ASIDE) & np.asarray(before.was_accepted)
            joined[before.rows[~was_in | (before.classes != number)]] = time
        return np.where(self.labelling.status == Status.ACCEPTED, joined, np.inf)[members]

    def _change(self, record: Callable[[], None]) -> None:
        self._require_writable()
        with self.at(self.decisions.revision):
            record()
            self.measures.update()
            self._write_labels(displace=True)

    def _write_labels(self, displace: bool) -> None:
        try:
            kept = self.labels_file.write(self.decisions, displace)
        except PartCoError as error:
            self.labels_note = str(error)
            return
        if kept is not None:
            self.labels_note = f"Your own version of labels.csv is kept as {kept}."
        elif displace:
            self.labels_note = ""

    def _require_writable(self) -> None:
        if self.read_only:
            raise WriteFailed(self.read_only)

    def _claim(self, claims: ExitStack) -> None:
        try:
            claims.enter_context(review_lock(self.collection.folder))
        except OSError as error:
            self.read_only = (
                f"Cannot write in {self.collection.folder / REVIEW_FOLDER}: {error.strerror}. You "
                "can look at this run, but not decide. Copy it to a folder of your own, and review "
                "the copy."
            )
