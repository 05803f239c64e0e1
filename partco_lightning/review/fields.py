"""The fields of a request's JSON, each of the kind that it should be."""

from typing import Any

from flask import request

from partco_lightning.errors import PartCoError

_KINDS = {int: "an integer", str: "text", bool: "true or false", list: "a list"}
_LARGEST = 2**53


def field(name: str, kind: type, default: Any = None) -> Any:
    try:
        body = request.get_json()
    except RecursionError:
        body = None
    if not isinstance(body, dict):
        raise PartCoError("The request must be a JSON object.")
    value = body.get(name, default)
    if type(value) is not kind or (isinstance(value, int) and abs(value) > _LARGEST):
        raise PartCoError(f"The request's {name} must be {_KINDS[kind]}.")
    return value


def rows_field() -> list[int]:
    rows = field("rows", list)
    if any(type(row) is not int for row in rows):
        raise PartCoError("The request's rows must be integers.")
    return rows
