"""One run under review, without a server."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from partco_lightning.errors import PartCoError
from partco_lightning.locks import can_lock
from partco_lightning.review.collection import Collection
from partco_lightning.review.edits import Edits
from partco_lightning.review.labels_file import LabelsFile
from partco_lightning.review.learning import Lesson, import_libraries, leaving_half
from partco_lightning.review.measures import Measures
from partco_lightning.runs.decisions import REVIEW_FOLDER, Decisions
from partco_lightning.runs.journal import WriteFailed
from partco_lightning.runs.sorting import Status, Step


class Outdated(PartCoError):
    """The decisions have changed since the caller last saw them."""


class Review:
    """Keeps the journal, the measures and `labels.csv` in step. Threads may share it.

    ```python
    with Review("RUN") as review:
        for row in review.questions(10):
            review.take(review.edits.answer(row, truth[row]))
        review.learn()
        names = review.sorting.image_names()
    ```

    Attributes:
        lock: Held by whoever reads or changes `sorting`.
        read_only: Why nothing can be saved, or else empty.
        labels_note: What the person should know of `labels.csv`, or else empty.
    """

    def __init__(self, run: str | Path, root: str | Path | None = None) -> None:
        self.collection = Collection(run, root)
        self.lock = threading.RLock()
        self.read_only = self.labels_note = ""
        folder, answer = self.collection.folder, self.collection.answer
        self._claim = self._claimed(folder / REVIEW_FOLDER)
        try:
            self.decisions = Decisions(folder, answer)
        except PartCoError:
            self.close()
            raise
        self.sorting = self.decisions.sorting
        self.edits = Edits(answer, self.sorting)
        self.measures = Measures(self.collection.points, self.sorting)
        self.labels_file = LabelsFile(folder, answer.paths)
        if self.decisions.revision and not self.read_only:  # a kill may have left it behind
            self._write_labels(displace=False)

    def __enter__(self) -> "Review":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._claim is not None:
            self._claim.release()

    @contextmanager
    def at(self, revision: int) -> Iterator[None]:
        """Holds the lock, for a caller who has seen every decision up to now."""
        with self.lock:
            if revision != self.decisions.revision:
                raise Outdated(
                    "The review was changed in another tab, so this was not done. Look at it "
                    "again, and then repeat it."
                )
            yield

    def take(self, step: Step) -> None:
        self._change(lambda: self.decisions.take(step))

    def undo(self) -> None:
        self._change(self.decisions.undo)

    def redo(self) -> None:
        self._change(self.decisions.redo)

    def learn(self, num_classes: int | None = None, revision: int | None = None) -> Step:
        """Sort the undecided images again, by default into as many classes as there are now."""
        self._require_writable()
        revision = self.decisions.revision if revision is None else revision
        with self.at(revision):
            lesson = Lesson.of(self.sorting, self.measures)
        step = lesson.learn(self.collection.points, self.collection.bursts(), num_classes)
        with self.at(revision):
            if len(step.rows):
                self.take(step)
        return step

    def questions(self, count: int) -> list[int]:
        """Up to `count` undecided rows, those whose answers would teach most first."""
        import_libraries()
        from partco_lightning.clustering.questions import most_instructive

        with self.lock:
            rows = self.sorting.in_play()
            is_decided = self.sorting.status[rows] == Status.ACCEPTED
            if is_decided.all():
                return []
            certainty = np.where(is_decided, 1, self.measures.certainty(rows))
        points = self.collection.points[rows]
        return rows[most_instructive(points, certainty, is_decided, count)].tolist()

    def division(self, number: int) -> tuple[list[int], list[int]]:
        """A suggested split of a class: the rows that stay, and those that leave."""
        with self.lock:
            members = self.sorting.members(number)
            members = members[np.argsort(-self.measures.typicality(members), kind="stable")]
            is_accepted = self.sorting.status[members] == Status.ACCEPTED
        leaves = leaving_half(self.collection.points[members], is_accepted)
        return members[~leaves].tolist(), members[leaves].tolist()

    def _change(self, record: Callable[[], None]) -> None:
        self._require_writable()
        with self.lock:
            record()
            self.measures.update()
            self._write_labels(displace=True)

    def _write_labels(self, displace: bool) -> None:
        try:
            kept = self.labels_file.write(self.sorting.labels(), displace)
        except PartCoError as error:
            self.labels_note = str(error)
            return
        self.labels_note = ""
        if kept is not None:
            self.labels_note = f"The run had a labels.csv of your own. It is kept as {kept}."

    def _require_writable(self) -> None:
        if self.read_only:
            raise WriteFailed(self.read_only)

    def _claimed(self, folder: Path) -> FileLock | None:
        """None where there are no locks. The journal then notices a second writer itself."""
        claim = FileLock(folder / ".lock", thread_local=False)
        try:
            folder.mkdir(exist_ok=True)
            if not can_lock(folder):
                return None
            claim.acquire(timeout=0)
        except Timeout:
            raise PartCoError(
                f"{folder.parent} is being reviewed already. Open the address that the other "
                "`partco review` printed, or stop it first."
            ) from None
        except OSError as error:
            self.read_only = (
                f"Cannot write in {folder}: {error.strerror}. You can look at this run, but not "
                "decide. Copy it to a folder of your own, and review the copy."
            )
            return None
        return claim
