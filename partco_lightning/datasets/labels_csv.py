"""Tables that pass through spreadsheets: reading labels, and keeping written text as text."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from partco_lightning.errors import PartCoError

MAX_BYTES = 200_000_000
# Apostrophes count too, so that a name which really begins with one comes back whole.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_HEADER_WITHIN = 20


def as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def to_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    content = io.StringIO()
    writer = csv.writer(content, lineterminator="\n")
    writer.writerow(header)
    writer.writerows([as_text(c) if isinstance(c, str) else c for c in row] for row in rows)
    return content.getvalue().encode(errors="backslashreplace")


def read_labels(file: Path) -> Iterator[tuple[int, str, str]]:
    """Each row's number, path and label. An empty label means unlabelled."""
    try:
        if file.stat().st_size > MAX_BYTES:
            raise PartCoError(f"{file} is over the limit of {MAX_BYTES // 10**6} MB for labels.")
        text = file.read_text("utf-8-sig")
    except OSError as error:
        raise PartCoError(f"Cannot read the labels {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise PartCoError(f'{file} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    rows, header = _after_header(file, text)
    path_at, label_at = header.index("path"), header.index("label")
    for number, cells in rows:
        where = f"Row {number} of {file}"
        if any(cells[len(header) :]):
            raise PartCoError(f"{where} has more cells than the header. Put its text in quotes.")
        cells += [""] * len(header)
        path, label = cells[path_at], cells[label_at]
        if label and not path:
            raise PartCoError(f"{where} has the label {label!r} but no path. Add one or delete it.")
        if path and [cell.lower() for cell in cells[: len(header)]] != header:
            yield number, from_text(path), from_text(label)


def _after_header(file: Path, text: str) -> tuple[Iterator[tuple[int, list[str]]], list[str]]:
    """The header tells the separator: it is the one that sets `path` and `label` apart."""
    for separator in ",;\t|":
        head = io.StringIO(text)
        for number in range(1, _HEADER_WITHIN + 1):
            line = head.readline(10_000)
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            header = [cell.strip().lower() for cell in cells]
            if "path" in header and "label" in header:
                if header.count("path") + header.count("label") > 2:
                    raise PartCoError(f"Row {number} of {file} names a column twice. Keep one.")
                return _rows(file, head, separator, number + 1), header
    raise PartCoError(f"{file} has no header with the columns path and label. Add it as row 1.")


def _rows(
    file: Path, rest: io.StringIO, separator: str, number: int
) -> Iterator[tuple[int, list[str]]]:
    try:
        for cells in csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True):
            yield number, [cell.strip() for cell in cells]
            number += 1
    except csv.Error as error:
        raise PartCoError(
            f"Row {number} of {file} is not CSV ({error}). Check its quotes."
        ) from error
