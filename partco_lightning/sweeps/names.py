"""A row's name as a folder, as Markdown and as LaTeX, with none of it taken for syntax."""

import re
import unicodedata

_NOT_IN_A_FOLDER = re.compile(r"[^\w +,=().\x80-\U0010ffff-]|(?<!\d)\.|\.(?!\d)|^[ -]| $")
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~$]")
_LATEX = {
    **{sign: rf"\{sign}" for sign in "{}$&#_%"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after \\ they would be its arguments
    **{sign: f"{sign}{{}}" for sign in "-',"},  # doubled, they would be ligatures
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "†": r"\dag{}",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "Ø": r"\O{}",
    "ł": r"\l{}",
    "Ł": r"\L{}",
    "æ": r"\ae{}",
    "→": r"$\rightarrow$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{MINUS SIGN}": "$-$",
    "\N{EN DASH}": "--{}",
    "\N{EM DASH}": "---{}",
    "\N{RIGHT SINGLE QUOTATION MARK}": "'{}",
    "\N{MICRO SIGN}": r"$\mu$",
}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma "
_GREEK += "tau upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
_LATEX |= {
    letter: rf"$\{name}$"
    for letter, name in zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK.split(), strict=True)
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def as_folder(name: str) -> str:
    """Different names give different folders, and none of them is a file of ours.

    >>> as_folder("../lr 0.1")
    '%2E%2E%2Flr 0.1'
    """
    return _NOT_IN_A_FOLDER.sub(lambda found: f"%{ord(found[0]):02X}", name)


def as_markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", text)


def as_latex(text: str) -> str:
    """ASCII that needs no package. A character that plain LaTeX lacks becomes its code point."""
    return "".join(map(_latex_of, unicodedata.normalize("NFC", text)))


def _latex_of(character: str) -> str:
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    decomposed = unicodedata.normalize("NFD", character)
    letter, marks = decomposed[0], decomposed[1:]
    if letter.isascii() and letter.isalpha() and marks in _ACCENTS:
        return rf"\{_ACCENTS[marks]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"
