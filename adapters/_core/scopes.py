"""Marks on the parts of a traced step that the user wrote, and what each of them computes."""

import collections
import contextlib
import re
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from adapters._core.jaxprs import equations

_MARK = re.compile(r"«(.*?)»")
_LARGEST_ARRAY = 4096


class Outline(NamedTuple):
    """The distinct numbers in a part, and a checksum of its operations and their use of those."""

    numbers: list[str]
    checksum: int


def part(name: str) -> contextlib.AbstractContextManager[None]:
    """Mark what is traced in this block. Profilers show the name too."""
    return jax.named_scope(f"«{name}»")


def within(jaxpr: ClosedJaxpr, name: str) -> set[int]:
    """The `id` of each operation in the part of this name."""
    return {id(e) for e, outers in equations(jaxpr) if name in _marks((*outers, e))}


def _marks(chain: Iterable[JaxprEqn]) -> list[str]:
    return _MARK.findall("/".join(str(equation.source_info.name_stack) for equation in chain))


def outlines(jaxpr: ClosedJaxpr) -> dict[str, Outline]:
    """The outline of each marked part that bears on training."""
    arrays = {id(name): a for name, a in zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True)}
    found: dict[str, tuple[collections.Counter[str], set[str]]] = {}
    outer: set[str] = set()
    for equation, outers in equations(jaxpr):
        marks = _marks((*outers, equation))
        if not marks or any(mark.startswith("metric") for mark in marks):
            continue
        if equation.primitive.name == "add_any":  # Which term's gradient is added to which other.
            continue
        outer.update(mark for mark in marks if mark.startswith("optimizer") and mark != marks[-1])
        numbers, rest = found.setdefault(marks[-1], (collections.Counter(), set()))
        rest.add(equation.primitive.name)
        if any(_is_seed(result.aval) for result in equation.outvars):
            continue
        for operand in equation.invars:
            value = operand.val if isinstance(operand, Literal) else arrays.get(id(operand))
            if value is None or not _is_setting(operand.aval):
                continue
            numbers[f"{_summary(value) if np.ndim(value) else float(value):.6g}"] += 1
    # An optimizer that calls the loss has the batch's size among its numbers, so it is told apart.
    return {
        "loss-calling " * (name in outer) + name: _outline(*part) for name, part in found.items()
    }


def _outline(numbers: collections.Counter[str], operations: set[str]) -> Outline:
    # The counts tell a weight decay of 0.1 from one of 0.001, though Adam has both numbers.
    ordered = sorted(numbers, key=lambda number: np.nan_to_num(float(number)))
    uses = sorted(operations), [numbers[number] for number in ordered]
    return Outline(ordered, zlib.crc32(str(uses).encode()))


def _summary(array: Any) -> float:
    """A number that follows an array's values and their order. A checksum would follow rounding."""
    values = np.nan_to_num(np.asarray(array, float).ravel(), posinf=1, neginf=-1)
    return float(np.sum((abs(values) + values / 2) * np.linspace(1, 2, len(values))))


def _is_seed(array: Any) -> bool:
    """Unsigned numbers and keys are seeds, which may vary by process."""
    kinds = (np.unsignedinteger, jax.dtypes.prng_key)
    return hasattr(array, "dtype") and any(jax.dtypes.issubdtype(array.dtype, k) for k in kinds)


def _is_setting(array: Any) -> bool:
    kinds = (np.floating, np.signedinteger)
    return array.size <= _LARGEST_ARRAY and any(
        jax.dtypes.issubdtype(array.dtype, k) for k in kinds
    )
