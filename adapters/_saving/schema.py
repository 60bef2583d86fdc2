"""The forms that values from a file must have, checked before anything is made from them."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp

from adapters._core.errors import DamagedFileError, printable, quoted, shortened

MAX_DEPTH, MAX_AXES = 256, 64
MAX_JSON = 100_000_000  # In bytes. The safetensors library reads no longer header.
# NumPy also reads records, sub-arrays and objects from a string, and evaluates parts of it.
_DTYPE = re.compile(
    r"bool|(u?int|b?float|complex)\d\w*|(<U|\|S)\d+|(datetime|timedelta)64(\[([1-9]\d*)?[^\W\d]+\])?"
)


class Predicate(NamedTuple):
    """The form of the values for which `holds` is true. `wanted` describes them for an error."""

    wanted: str
    holds: Callable[[Any], bool]


class OrNull(NamedTuple):
    """None, or a value of this form."""

    form: "Schema"


Schema: TypeAlias = "type | Predicate | OrNull | list[Schema] | dict[str, Schema]"
"""A type is matched exactly, and `[form]` is a list of any length. A dict gives the forms of
fields: "name" must be there, "name?" may be absent, and "*" is for all. Other fields are allowed.
"""


class Malformed(DamagedFileError):
    """What is wrong with a value, said by code that does not know its file."""


def damaged(path: Path, reason: str) -> DamagedFileError:
    reason = printable(shortened(reason, 500))
    return DamagedFileError(f"'{path}' is damaged: {reason}. Use another copy or an earlier save.")


@contextlib.contextmanager
def blamed_on(path: Path) -> Iterator[None]:
    """Name the file that a malformed value came from."""
    try:
        yield
    except Malformed as error:
        raise damaged(path, str(error)) from None


def check_schema(value: Any, form: Schema, place: str) -> None:
    """Raise `Malformed` unless `value`, which is called `place`, has this form."""
    match form:
        case type():
            if type(value) is not form:
                raise Malformed(f"{place} is {quoted(value)}, not of the type {form.__name__}")
        case Predicate(wanted, holds):
            if not holds(value):
                raise Malformed(f"{place} claims to be {quoted(value)}, which is not {wanted}")
        case OrNull(other):
            if value is not None:
                check_schema(value, other, place)
        case [each]:
            check_schema(value, list, place)
            for index, item in enumerate(value):
                check_schema(item, each, f"{place}[{index}]")
        case dict():
            check_schema(value, dict, place)
            for field, part in form.items():
                for key in value if field == "*" else [field.removesuffix("?")]:
                    if key in value:
                        check_schema(value[key], part, f"{place}[{shortened(repr(key))}]")
                    elif key == field:
                        raise Malformed(f"{place} lacks {key!r}")


def parse(text: str | bytes, place: str) -> Any:
    """JSON that is shallow enough to be walked by recursion."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise Malformed(f"{place} is not {SHALLOW.wanted}") from None
    except ValueError as error:
        raise Malformed(f"{place} is not JSON ({error})") from None
    check_schema(value, SHALLOW, place)
    return value


def read(path: Path, place: str) -> Any:
    """The JSON in a file, unless parsing it could take all the memory."""
    if (size := path.stat().st_size) > MAX_JSON:
        raise Malformed(f"{place} has {size:,} bytes, and at most {MAX_JSON:,} of JSON are read")
    return parse(path.read_bytes(), place)


def shape_within(bits: int) -> Predicate:
    """A shape of at most `2**bits` elements. An empty axis does not excuse the others."""

    def holds(shape: Any) -> bool:
        counts = type(shape) is list and len(shape) <= MAX_AXES and all(map(COUNT.holds, shape))
        return counts and math.prod(filter(None, shape)) <= 2**bits

    return Predicate(f"a shape of at most {MAX_AXES} axes and 2**{bits} elements", holds)


def _is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        groups = [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]
        if not groups:
            return True
        level = [item for group in groups for item in group]
    return False


def _is_dtype(name: Any) -> bool:
    try:
        return bool(_DTYPE.fullmatch(name)) and str(jnp.dtype(name)) == name
    except (TypeError, ValueError):
        return False


COUNT = Predicate("a count", lambda value: type(value) is int and 0 <= value < 2**63)
SHAPE = shape_within(48)
DTYPE = Predicate("the name of a dtype", _is_dtype)
SHALLOW = Predicate(f"JSON of at most {MAX_DEPTH} levels", _is_shallow)
