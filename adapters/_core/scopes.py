"""Marks on the parts of a traced step that the user wrote, and what each of them computes."""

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
    """The distinct numbers in a part, and a checksum of its kinds of operation and small arrays."""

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
    """The outline of each marked part."""
    arrays = {id(name): a for name, a in zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True)}
    found: dict[str, tuple[set[str], set[str]]] = {}
    for equation, outers in equations(jaxpr):
        if not (marks := _marks((*outers, equation))):
            continue
        numbers, rest = found.setdefault(marks[-1], (set(), set()))
        rest.add(equation.primitive.name)
        for operand in equation.invars:
            value = operand.val if isinstance(operand, Literal) else arrays.get(id(operand))
            if value is None or not _is_setting(operand.aval):
                continue
            if np.ndim(value):
                rest.add(str(zlib.crc32(np.asarray(value).tobytes())))
            else:
                numbers.add(f"{float(value):.6g}")
    return {
        name: Outline(sorted(numbers), zlib.crc32(" ".join(sorted(rest)).encode()))
        for name, (numbers, rest) in found.items()
    }


def _is_setting(array: Any) -> bool:
    """Whether a constant counts. Unsigned numbers and keys are seeds, which vary by process."""
    kinds = (np.floating, np.signedinteger)
    return array.size <= _LARGEST_ARRAY and any(
        jax.dtypes.issubdtype(array.dtype, k) for k in kinds
    )
