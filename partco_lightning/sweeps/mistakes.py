"""One message for what is wrong with any of a sweep's rows."""

from partco_lightning.errors import PartCoError

_MOST_SHOWN = 10


def list_mistakes(mistakes: list[tuple[str, str]]) -> PartCoError:
    """Each is a row and its message. One in the shared flags is told once."""
    rows_of: dict[str, list[str]] = {}
    for row, message in dict.fromkeys(mistakes):
        rows_of.setdefault(message, []).append(row)
    told = []
    for message, (first, *others) in list(rows_of.items())[:_MOST_SHOWN]:
        more = f" and {len(others)} more" if others else ""
        told.append(f"Row {first}{more}: {message}")
    return PartCoError("\n".join(told))
