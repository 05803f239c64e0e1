"""Which names a class may have: those that a run reads back from a labels file unchanged."""

import unicodedata

from partco_lightning.datasets.labels_csv import as_text, from_text, plain_name
from partco_lightning.errors import PartCoError
from partco_lightning.runs.sorting import PLACEHOLDER, Answer, Sorting

LONGEST_NAME = 200
_NO_TEXT = ("Cc", "Cs")  # controls, and halves of a character
_RESERVED = "\ufdd0"  # by the reader of labels


class NameTaken(PartCoError):
    """Another class has the name. Whether to merge the two is the person's choice."""

    def __init__(self, name: str, owner: int) -> None:
        super().__init__(f"There is a class “{name}” already. Merge with it, or choose another.")
        self.owner = owner


class NameRules:
    def __init__(self, answer: Answer, sorting: Sorting) -> None:
        self._answer, self._sorting = answer, sorting

    def owner_of(self, typed: str) -> int | None:
        """The class of that name. As in a labels file, letter case makes no second class."""
        name, names = plain_name(typed), self._sorting.names
        exact = [number for number in names if names[number] == name]
        alike = [number for number in names if names[number].casefold() == name.casefold()]
        return next(iter(exact + alike), None)

    def checked(self, typed: str, number: int | None = None) -> str:
        """The name as it is stored, if the class `number`, or else a new one, may have it."""
        name = plain_name(typed)
        if not name:
            raise PartCoError("The name is empty. Type one.")
        if len(name) > LONGEST_NAME:
            raise PartCoError(f"The name has {len(name):,} characters. Use up to {LONGEST_NAME}.")
        if PLACEHOLDER.fullmatch(name):
            raise PartCoError(f"“{name}” is a placeholder, which is never a label. Choose a name.")
        if not _survives_a_file(name):
            raise PartCoError("The name has a control character or an escape. Leave that out.")
        owner = self.owner_of(name)
        if owner is not None and owner != number:
            raise NameTaken(self._sorting.names[owner], owner)
        if folder := self._folder_spelled_otherwise(name):
            raise PartCoError(
                f"A run would read “{name}” as “{folder}”, which is one of the photo folders. "
                "Spell it so, or choose another name."
            )
        return name

    def _folder_spelled_otherwise(self, name: str) -> str | None:
        known = self._answer.known
        alike = [other for other in known if other.casefold() == name.casefold()]
        if not alike or name in known:
            return None
        parents = {path.rpartition("/")[0] for path in self._answer.paths}
        folders = {plain_name(folder) for parent in parents for folder in parent.split("/")}
        return next((other for other in alike if other in folders), None)


def _survives_a_file(name: str) -> bool:
    if _RESERVED in name or any(unicodedata.category(sign) in _NO_TEXT for sign in name):
        return False
    return from_text(as_text(name)) == name
