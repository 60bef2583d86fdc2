"""The forms that `rename` can take, and the answers that it can give."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from adapters._core.errors import listing, suggestion
from adapters._core.text import quoted
from adapters._core.trees import Array, is_array
from adapters._storage.matching import BOX, EMA, PARAMS, bare

Rename = Mapping[str, str | None] | Callable[..., Any] | None


class Renaming:
    """A `rename` of the entries `names`, which sees their arrays too if it `takes_arrays`."""

    def __init__(self, rename: Rename, names: Collection[str]) -> None:
        if rename is None or isinstance(rename, Mapping):
            rename = _lookup(rename or {}, names)
        if not callable(rename):
            raise TypeError(f"rename must be a dict of names or a function, got {rename!r}.")
        self._rename: Callable[..., Any] = rename
        self.takes_arrays = _takes_array(rename)

    def name(self, old: str) -> str | None:
        """An entry's new name, or None if it is dropped."""
        match result := self._rename(old):
            case None | (None, _):
                return None
            case str():
                return result
        raise _unclear(result, old)

    def arrays(self, old: str, array: Array) -> list[tuple[str, Array]]:
        """The named arrays that an entry becomes."""
        pairs: Collection[Any]
        match result := self._rename(old, array):
            case None | str():
                pairs = [(result, array)]
            case (None | str(), _):
                pairs = [result]
            case Mapping():
                pairs = result.items()
            case [*pairs]:
                pass
            case _:
                raise _unclear(result, old)
        kept: list[tuple[str, Array]] = []
        for pair in pairs:
            match pair:
                case (None, _):
                    pass
                case (str() as new, np.generic() as value):
                    kept.append((new, np.asarray(value)))
                case (str() as new, value) if is_array(value):
                    kept.append((new, value))
                case _:
                    raise _unclear(result, old)
        return kept


def _unclear(result: object, old: str) -> TypeError:
    return TypeError(
        f"rename gave {quoted(result)} for {quoted(old)}. Return a name, or None to drop the "
        "entry. A function of (name, array) may also return a pair (name, array), or, to split "
        "the entry, a dict {name: array} or a list of pairs."
    )


def _takes_array(rename: Callable[..., Any]) -> bool:
    try:
        parameters = list(inspect.signature(rename).parameters.values())
    except ValueError:  # Some built-in callables publish no signature.
        return False
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return True
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return any(p.default is p.empty or p.name == "array" for p in positional[1:2])


def _spellings(name: str) -> tuple[str, ...]:
    """The keys by which a dict can speak of an entry, the most exact first."""
    return name, bare(name), name.removesuffix(BOX), bare(name).removesuffix(BOX)


def _lookup(table: Mapping[str, str | None], names: Collection[str]) -> Callable[[str], Any]:
    known = {key for name in names for key in _spellings(name)}
    for old in table:
        if old not in known:
            raise ValueError(
                f"rename has the key {old!r}, which is not in the file.{suggestion(old, known)} "
                f"Its keys are the file's names: {listing(names)}."
            )

    def lookup(name: str) -> str | None:
        if name in table or not name.startswith(EMA):
            return next((table[key] for key in _spellings(name) if key in table), name)
        # An average goes where its weight goes.
        new = lookup(PARAMS + bare(name))
        return None if new is None else EMA + bare(new)

    return lookup
