"""`RUN/labels.csv`, which follows the decisions. One that we did not write is never lost."""

import csv
import hashlib
import io
from functools import cached_property
from itertools import count
from pathlib import Path

from partco_lightning.datasets.labels_csv import as_text
from partco_lightning.errors import PartCoError
from partco_lightning.files import remove_partial, write_whole
from partco_lightning.runs.decisions import REVIEW_FOLDER


class LabelsFile:
    def __init__(self, run: Path, paths: list[str]) -> None:
        self.path = run / "labels.csv"
        self._paths = paths
        self._our_hashes = run / REVIEW_FOLDER / "labels.sha256"

    def content(self, labels: list[str]) -> bytes:
        """Every image has a row, so that the file replaces the folders and any earlier file."""
        text = io.StringIO()
        text.write("\ufeffpath,label\n")  # the mark tells a spreadsheet that this is UTF-8
        # Only in quotes is a name such as NA no missing value.
        writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL)
        cells = {label: as_text(label) for label in set(labels)}
        writer.writerows(zip(self._path_cells, map(cells.get, labels), strict=True))
        return text.getvalue().encode(errors="backslashreplace")

    def write(self, labels: list[str], displace: bool = True) -> Path | None:
        """Returns where a user's own file was moved. Without `displace`, such a file stays."""
        content, kept = self.content(labels), None
        try:
            present = _hash(self.path.read_bytes()) if self.path.exists() else ""
            if present == _hash(content):
                return None
            if present and present not in self._written():
                if not displace:
                    return None
                kept, present = self._keep_users_file(), ""
            # Both count as ours, since a kill may come between the two writes.
            write_whole(self._our_hashes, f"{present}\n{_hash(content)}\n")
            remove_partial(self.path)
            write_whole(self.path, content)
        except (OSError, PartCoError) as error:
            cause = getattr(error.__cause__ or error, "strerror", error)
            raise PartCoError(
                f"Your decisions are saved, but {self.path} is out of date: {cause}. Free some "
                "space, or close the program that has it open. The next decision writes it again."
            ) from error
        return kept

    @cached_property
    def _path_cells(self) -> list[str]:
        return [as_text(path) for path in self._paths]

    def _written(self) -> list[str]:
        if not self._our_hashes.exists():
            return []
        return self._our_hashes.read_text(errors="replace").split()

    def _keep_users_file(self) -> Path:
        names = (self.path.with_name(f"labels-kept-{number}.csv") for number in count(1))
        return self.path.rename(next(name for name in names if not name.exists()))


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
