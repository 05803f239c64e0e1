"""Tables that pass through spreadsheets: reading labels, and keeping written text as text."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from partco_lightning.errors import PartCoError

MAX_BYTES = 200_000_000
SHEET_SUFFIXES = (".csv", ".tsv", ".txt")
# Apostrophes count too, so that a name which really begins with one comes back whole.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
MISSING_VALUES = ("NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL")
_QUOTED_MISSING = re.compile(f'"({"|".join(MISSING_VALUES)})"')
_WAS_QUOTED = "\ufdd0"  # a code point that is reserved for such marks
_UNDECODED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
_FILE_COLUMNS = ("file", "filename", "file name", "file_name", "filepath", "file_path")
_FOLDER_COLUMNS = ("relativepath", "folder", "directory")
_HEADER_WITHIN = 20
_LONGEST_HEADER = 10_000


def as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def from_text(cell: str) -> str:
    """Undoes `to_csv`, which also escapes the bytes of a file's name that are no UTF-8."""
    cell = _UNDECODED_BYTE.sub(lambda escape: chr(int(escape[1], 16)), cell)
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def to_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    content = io.StringIO()
    writer = csv.writer(content, lineterminator="\n")
    writer.writerow(header)
    writer.writerows([as_text(c) if isinstance(c, str) else c for c in row] for row in rows)
    return content.getvalue().encode(errors="backslashreplace")


def plain_name(text: str) -> str:
    """Other spaces, or macOS's accents, look the same and must not make a second class."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def read_labels(
    file: Path, column: str = "label", names: Collection[str] = ()
) -> Iterator[tuple[int, str, str]]:
    """Each row's number, path and label. An empty label means unlabelled.

    So does a missing value as R or a database writes it, unless it is quoted or one of `names`.
    """
    column = column.strip().lower()
    text = _QUOTED_MISSING.sub(rf'"\1{_WAS_QUOTED}"', _read_text(file))
    header, rows = _parse_sheet(file, text, required=(column,), optional=("path",))
    path_columns = _path_columns(file, header)
    for number, cells in rows:
        label = cells[column]
        is_missing = label in MISSING_VALUES and label not in names
        label = "" if is_missing else label.replace(_WAS_QUOTED, "")
        *folders, name = (cells[key].replace(_WAS_QUOTED, "") for key in path_columns)
        path = "/".join([*filter(None, folders), name]) if name else ""
        if label and not path:
            raise PartCoError(
                f"Row {number} of {file} has the label {label!r} but no path. Add one or delete it."
            )
        if path:
            yield number, path, label


def read_sheet(
    file: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    aliases: Mapping[str, str] | None = None,
) -> tuple[list[str], Iterator[tuple[int, dict[str, str]]]]:
    """The header in lower case, and each row's number with its cells by column. Cells are text."""
    return _parse_sheet(file, _read_text(file), required, optional, aliases)


def _path_columns(file: Path, header: list[str]) -> list[str]:
    """The column of the path, or those of a folder and a file, as Timelapse writes them."""
    if "path" in header:
        return ["path"]
    files = [name for name in _FILE_COLUMNS if name in header]
    if not files:
        raise PartCoError(f"{file} has no header with the column path, or file. Add it as row 1.")
    folders = [name for name in _FOLDER_COLUMNS if name in header]
    return folders[:1] + files[:1]


def _parse_sheet(
    file: Path,
    text: str,
    required: Sequence[str],
    optional: Sequence[str] = (),
    aliases: Mapping[str, str] | None = None,
) -> tuple[list[str], Iterator[tuple[int, dict[str, str]]]]:
    rest, separator, number, written = _find_header(file, text, required)
    header = [(aliases or {}).get(column, column) for column in written]
    if twice := [column for column in (*required, *optional) if header.count(column) > 1]:
        raise PartCoError(f"Row {number} of {file} names the column {twice[0]} twice. Keep one.")

    def by_column() -> Iterator[tuple[int, dict[str, str]]]:
        for row, cells in _rows(file, rest, separator, number + 1):
            if any(cells[len(header) :]):
                raise PartCoError(
                    f"Row {row} of {file} has more cells than the header. Put its text in quotes, "
                    "or give every column a name."
                )
            cells = (cells + [""] * len(header))[: len(header)]
            if [cell.lower() for cell in cells] != written:
                yield row, dict(zip(header, map(from_text, cells), strict=True))

    return header, by_column()


def _read_text(file: Path) -> str:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise PartCoError(f"{file} is over the limit of {MAX_BYTES // 10**6} MB for labels.")
        content = file.read_bytes()
        return content.decode(json.detect_encoding(content))  # UTF-8, -16 or -32
    except OSError as error:
        raise PartCoError(f"Cannot read the labels {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        row = len(error.object[: error.start + 1].splitlines())
        raise PartCoError(
            f'Row {row} of {file} is not UTF-8 text. Save the file as "CSV UTF-8".'
        ) from error


def _find_header(
    file: Path, text: str, required: Sequence[str]
) -> tuple[io.StringIO, str, int, list[str]]:
    """What follows the header, the separator that sets its columns apart, its row, and itself."""
    for separator in ",;\t|":
        rest = io.StringIO(text, newline=None)
        for number in range(1, _HEADER_WITHIN + 1):
            line = rest.readline(_LONGEST_HEADER)
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            header = [cell.strip().lower() for cell in cells]
            if set(required) <= set(header):
                return rest, separator, number, header
    columns = "the column" + "s" * (len(required) > 1)
    other = ", or name the labels' column with --data.label_column" * (required == ("label",))
    raise PartCoError(
        f"{file} has no header with {columns} {' and '.join(required)}. Add it as row 1{other}."
    )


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
