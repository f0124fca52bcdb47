"""Names as a posterior holds them. netCDF cannot store every name, so some are respelt, and the originals are kept."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

ORIGINALS = "original_names"  # the coordinate that holds them, as JSON

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_MARK = "_nc4_non_coord"  # netCDF's own


def as_text(text: str) -> str:
    return _NOT_TEXT.sub("_", text)


def as_name(name: str) -> str:
    """Of a variable or a dimension. A slash would begin a group, a dot is the group itself, and a mark is dropped."""
    return as_text(name).replace("/", "_").replace(_MARK, _MARK.upper()) + "_" * (name in ("", "."))


class Respelling:
    """New spellings that differ from each other and from all the text `in_use`, so that each can be undone."""

    def __init__(self, in_use: Iterable[str]) -> None:
        self._in_use, self._originals = {ORIGINALS, *in_use}, dict[str, str]()

    def name(self, name: str, clashes: bool = False) -> str:
        return self._new(name, as_name(name)) if clashes or name == ORIGINALS or as_name(name) != name else name

    def text(self, value: Any) -> Any:
        return self._new(value, as_text(value)) if isinstance(value, str) and _NOT_TEXT.search(value) else value

    def _new(self, original: str, new: str) -> str:
        while new in self._in_use or self._originals.setdefault(new, original) != original:
            new += "_"
        return new

    def coords(self) -> dict[str, list[str]]:
        return {ORIGINALS: [json.dumps(self._originals)]} if self._originals else {}


def as_given(
    variables: dict[str, Any], coords: dict[str, list[Any]], attrs: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, list[Any]], dict[str, Any]]:
    """The parts of a posterior, with whatever was respelt as it was first given."""
    if ORIGINALS not in coords:
        return variables, coords, dict(attrs)
    try:
        originals = json.loads(coords[ORIGINALS][0])
    except (IndexError, RecursionError, TypeError, ValueError):
        originals = None
    if not isinstance(originals, dict) or not all(isinstance(name, str) for name in originals.values()):
        raise ValueError(f"params: the coordinate {ORIGINALS} is damaged. Restore the posterior from a copy.")

    def original(value: Any) -> Any:
        return originals.get(value, value) if isinstance(value, str) else value

    return (
        {original(name): values for name, values in variables.items()},
        {original(dim): list(map(original, labels)) for dim, labels in coords.items() if dim != ORIGINALS},
        {key: original(value) for key, value in attrs.items()},
    )
