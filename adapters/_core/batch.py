"""A batch, and how its `x` becomes the arguments of a module."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from adapters._core.errors import listing, suggestion
from adapters._core.trees import PyTree

_P = inspect.Parameter


class Batch(NamedTuple):
    """The rows of one step.

    Args:
        x: The inputs: an array, or a tuple, dict or other pytree of arrays.
        y: The labels, if any.
        sample_weight: Weights per row or per element, if any.
    """

    x: Any
    y: Any = None
    sample_weight: PyTree = None


def as_batch(value: Any) -> Batch:
    """Read `x`, `(x,)`, `(x, y)` or `(x, y, sample_weight)` as a batch."""
    if isinstance(value, Batch):
        return value
    if not isinstance(value, tuple | list):
        return Batch(value)
    if not 1 <= len(value) <= 3:
        raise ValueError(
            f"A batch is x, (x, y) or (x, y, sample_weight), but this one has {len(value)} parts. "
            "Group several inputs in a tuple of their own: ((x1, x2), y)."
        )
    return Batch(*value)


def count_rows(batch: Batch) -> int:
    """The length of the labels, else of the weights, else of the first input; 1 for scalars."""
    leaves = jax.tree.leaves((batch.y, batch.sample_weight, batch.x))
    return next((leaf.shape[0] for leaf in leaves if getattr(leaf, "shape", ())), 1)


def input_names(signature: inspect.Signature | None) -> tuple[list[str], list[str]]:
    """The names of a module's inputs, and those among them that have no default."""
    parameters = signature.parameters.values() if signature else ()
    named = [p for p in parameters if p.kind not in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD)]
    return [p.name for p in named], [p.name for p in named if p.default is p.empty]


def call_with(f: Callable[..., Any], signature: inspect.Signature | None, x: Any) -> Any:
    """Call `f` on `x`: a tuple by position, a dict by name or whole, anything else whole."""
    if not isinstance(x, list | Mapping):
        return _by_position(f, signature, x) if type(x) is tuple else f(x)
    signature = inspect.signature(f) if signature is None else signature
    names, required = input_names(signature)
    if isinstance(x, list):
        return f(*x) if len(required) > 1 else f(x)

    unknown = [key for key in x if key not in names]
    if not unknown:
        return f(**x)
    takes_keywords = any(p.kind is _P.VAR_KEYWORD for p in signature.parameters.values())
    takes_args = any(p.kind is _P.VAR_POSITIONAL for p in signature.parameters.values())
    # f(*args, **kwargs) is a container such as Sequential, which wants one positional input.
    if takes_keywords and set(required) <= x.keys() and (names or not takes_args):
        return f(**x)
    complaint = (
        f"x has the key {unknown[0]!r}, which matches no input of the module."
        f"{suggestion(unknown[0], names)} Its inputs are: {listing(names)}. "
        "Rename or remove that key."
    )
    if len(required) > 1 or (len(names) > 1 and len(unknown) < len(x)):
        raise ValueError(complaint)
    try:
        return f(x)
    except (TypeError, AttributeError) as error:
        raise ValueError(f"{complaint} Passed whole, the dict gave: {error}") from error


def _by_position(f: Callable[..., Any], signature: inspect.Signature | None, x: Any) -> Any:
    try:
        return f(*x)
    except TypeError as error:
        if len(x) > len(input_names(signature)[0]):
            error.add_note(
                f"x is a tuple, so its {len(x)} parts were passed as inputs. "
                "If one of them is the labels, pass it apart: fit(x, y)."
            )
        raise
