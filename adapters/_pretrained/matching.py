"""Which of a model's arrays each name in a file stands for."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.errors import listing, quoted, suggestion
from adapters._core.paths import matches, require_match
from adapters._core.trees import Array, is_array, is_key
from adapters._pretrained.readers import Reader

PARAMS, STATES, EMA = _GROUPS = ("params/", "states/", "ema_params/")
Globs = tuple[str, ...]
BOX = "/value"
"""How a path ends where the array is in an NNX variable, or in one of Linen's boxes."""
# An NNX state holds its random streams. A model draws from its seed and step, and has none.
_NNX_STREAM = re.compile(r"(.*/)?rngs/([^/]+/)?(key|count)(/value)?")


class LoadReport(NamedTuple):
    """What `load_weights` did, as lists of paths.

    Args:
        loaded: The model's weights that took their values from the file.
        missing: The model's weights that the file lacks, and that keep their values.
        unused: The file's entries that match nothing in the model.
    """

    loaded: list[str]
    missing: list[str]
    unused: list[str]


class Match(NamedTuple):
    """The entry `origin` of a file, which is called `name` in the model's terms."""

    origin: str
    name: str
    target: str
    """The array that it must fit: `name` itself, one that is tied to it, or "" if it is unused."""


def bare(name: str) -> str:
    return name.partition("/")[2] if name.startswith(_GROUPS) else name


def _is_average(name: str) -> bool:
    return f"{name}/".startswith(EMA)


class Matcher:
    """Matches the entries of a source to a model's arrays.

    Args:
        targets: The names "params/<path>", "states/<path>" and "ema_params/<path>".
        tied: Groups of paths that are one weight. Any one name of a group fills all its targets.
        optional: Targets that do not count as missing.
        skip: Globs of the weights that stay as they are, with their tied copies.
        exact: Whether a name that `rename` left alone has its prefix already, as in our own saves.
    """

    def __init__(
        self,
        source: Reader,
        targets: Collection[str],
        tied: Collection[Sequence[str]],
        optional: Collection[str],
        skip: Globs,
        exact: bool,
    ) -> None:
        self._label, self._aliases = source.label, source.aliases
        self._targets, self._optional, self._exact = targets, optional, exact
        self._ties = _ties(targets, tied)
        self._known, self._skip = {*targets, *self._ties}, skip
        paths = sorted(set(map(bare, self._known)))
        skipped = {path for pattern in skip for path in require_match("skip", pattern, paths)}
        self._skipped = skipped.union(*(group for group in tied if not skipped.isdisjoint(group)))

    def match(self, old: str, new: str) -> Match:
        name = new if self._exact and new == old else self._resolve(old, new)
        # The other spellings: without a variable's box, and with PyTorch's dots.
        for other in {new.removesuffix(BOX), new.replace(".", "/")} - {new}:
            if name not in self._known and (found := self._resolve(old, other)) in self._known:
                name = found
        target = name if name in self._targets else self._ties.get(name, [""])[0]
        return Match(old, name, "" if self._is_skipped(name) else target)

    def report(self, matches: Sequence[Match], strict: bool) -> LoadReport:
        """What these matches fill and leave. Only tied weights may be given twice."""
        aliases = self._aliases
        matches = [m for m in matches if not self._is_skipped(m.name)]
        matches = [m for m in matches if m.target or m.origin not in aliases]
        used = {aliases[m.origin] for m in matches if m.origin in aliases}
        matches = [m for m in matches if m.target or m.origin not in used]
        origins: dict[str, str] = {}
        for old, name, _ in matches:
            stored = {aliases.get(origin, origin) for origin in (old, origins.get(name, old))}
            is_shared = name in self._ties or (len(stored) == 1 and stored <= used)
            if name in origins and not is_shared:
                raise ValueError(
                    f"Both {quoted(origins[name])} and {quoted(old)} in {self._label} land on "
                    f"{quoted(name)}. Use rename to give one another name, or None to drop it."
                )
            origins[name] = old
        filled = {target for name in origins for target in self._ties.get(name, [name])}
        weights = [
            name for name in self._targets if not (_is_average(name) or self._is_skipped(name))
        ]
        missing = [bare(n) for n in weights if n not in filled and n not in self._optional]
        # A model loses nothing by having no place for an average or a random stream.
        unused = [m.name for m in matches if not m.target and not _is_average(m.name)]
        unused = [bare(name) for name in unused if not _NNX_STREAM.fullmatch(name)]
        hint = suggestion(unused[0], missing) if unused else ""
        if (
            self._targets
            and filled.isdisjoint(self._targets)
            and not (strict and (missing or unused))
        ):
            raise ValueError(
                f"Nothing in {self._label} would be loaded. The model wants {listing(missing)}, "
                f"and the file offers {listing(unused)}.{hint} "
                + ("Skip less, or pass" if self._skip else "Pass")
                + " rename=... to map names."
            )
        if strict and (missing or unused):
            raise ValueError(
                f"{self._label[0].upper()}{self._label[1:]} does not fit the model. Missing from "
                f"the file: {listing(missing)}. Unused in the file: {listing(unused)}.{hint} "
                "Pass rename=... to map names, or strict=False to load what fits."
            )
        return LoadReport([bare(name) for name in weights if name in filled], missing, unused)

    def share(self, arrays: Iterable[tuple[Match, Array]]) -> dict[str, tuple[Match, Array]]:
        """The entry that fills each target. One name of a tied weight fills all its copies."""
        groups: dict[tuple[str, ...], list[tuple[Match, Array]]] = {}
        for match, array in arrays:
            groups.setdefault(self._ties.get(match.name, (match.name,)), []).append((match, array))
        chosen = {}
        for targets, entries in groups.items():
            # An alias that repeats a copy's values says nothing new.
            copies = [array for match, array in entries if match.name in targets]
            kept = [
                (match, array)
                for match, array in entries
                if match.name in targets or not any(_equal(array, copy) for copy in copies)
            ]
            for target in targets:
                own = [entry for entry in kept if entry[0].name == target]
                aliases = [entry for entry in kept if entry[0].name not in targets]
                chosen[target] = self._agreed(target, own + aliases if own else kept)
        return chosen

    def _is_skipped(self, name: str) -> bool:
        path = bare(name)
        spellings = (path,) if name in self._known else (path, path.replace(".", "/"))
        return path in self._skipped or any(matches(p, s) for p in self._skip for s in spellings)

    def _agreed(self, target: str, entries: list[tuple[Match, Array]]) -> tuple[Match, Array]:
        (first, values), *others = entries
        for other, array in others:
            if not _equal(values, array):
                raise ValueError(
                    f"{quoted(first.origin)} and {quoted(other.origin)} in {self._label} have "
                    f"different values, but both land on {quoted(bare(target))}, since the model "
                    "ties them. Untie them in the model, or drop one with "
                    f"rename={{{quoted(other.origin)}: None}}."
                )
        return first, values

    def _resolve(self, old: str, new: str) -> str:
        """The target or alias that a name stands for, or the name itself if there is none."""
        if new in self._known:
            return new
        if old.startswith(EMA) and not new.startswith(_GROUPS):
            return EMA + new
        fits = [group + new for group in (PARAMS, STATES) if group + new in self._known]
        fits = [name for name in fits if old.startswith(name.partition("/")[0] + "/")] or fits
        if len(fits) > 1:
            raise ValueError(
                f"The name {new!r} is ambiguous: the model has both {fits[0]!r} and {fits[1]!r}. "
                f"Choose one with rename={{{quoted(old)}: {fits[0]!r}}}."
            )
        return fits[0] if fits else new


def _ties(
    targets: Collection[str], tied: Collection[Sequence[str]]
) -> Mapping[str, tuple[str, ...]]:
    """For each name of a tied weight, with its prefix, the targets that are this weight."""
    ties: dict[str, tuple[str, ...]] = {}
    for paths in tied:
        for groups in ((PARAMS, STATES), (EMA,)):
            if copies := tuple(g + path for g in groups for path in paths if g + path in targets):
                prefix = copies[0].removesuffix(bare(copies[0]))
                aliases = [prefix + path for path in paths if path not in map(bare, copies)]
                ties |= dict.fromkeys([*copies, *aliases], copies)
    return ties


@jax.jit
def _equal(a: Array, b: Array) -> jax.Array:
    return (a == b).all() if is_key(a) else jnp.array_equal(a, b, equal_nan=True)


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

    def parts(self, old: str, array: Array | None = None) -> list[tuple[str, Any]]:
        """The named arrays that an entry becomes. Unless `rename` takes arrays, these are None."""
        pairs: Collection[Any]
        match result := self._rename(old, array) if self.takes_arrays else self._rename(old):
            case None | (None, _):
                return []
            case str():
                return [(result, array)]
            case Mapping():
                pairs = result.items()
            case [*pairs] if not (pairs and isinstance(pairs[0], str)):
                pass
            case _:
                pairs = [result]
        kept: list[tuple[str, Array]] = []
        for pair in pairs:
            match pair:
                case (None, _):
                    pass
                case (str() as new, value) if self.takes_arrays and is_array(value):
                    kept.append(
                        (new, np.asarray(value) if isinstance(value, np.generic) else value)
                    )
                case _:
                    raise TypeError(
                        f"rename gave {quoted(result)} for {quoted(old)}. Return a name, or None "
                        "to drop the entry. A function of (name, array) may also return a pair "
                        "(name, array), or, to split the entry, a dict {name: array} or a list of "
                        "pairs."
                    )
        return kept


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
