"""Two repairs to an Optax optimizer, made in a copy of the closures that hold its parts.

Optax needs masks and label trees in the very structure of the params. Users make them from their
framework's own tree, which has the same paths in other containers, and no LoRA factors. The params
cannot give way, since their structure is that of the saved optimizer state.

`MultiSteps` passes `value=` and the like on, but Optax's wrappers keep them from it, as it is not
of the class by which they know that.
"""

import contextlib
import copy
import functools
import itertools
import operator
from types import CellType, FunctionType, MethodType
from typing import Any

import jax
import optax

from adapters._core.errors import listing
from adapters._core.paths import above, by_path, join, replace_by_path
from adapters._core.trees import Params, PyTree


def repaired(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """An equal optimizer that takes extra arguments, and whose masks go by path."""
    copies: dict[int, Any] = {}

    def of(value: Any, name: object = None) -> Any:
        is_mask = name in ("mask", "param_labels", "weight_decay_mask", "trust_ratio_mask")
        if is_mask and not isinstance(value, optax.GradientTransformation | optax.MultiSteps):
            return value if value is None or type(value) is bool else functools.partial(_for, value)
        if id(value) not in copies:
            copies[id(value)] = value  # A closure may hold itself.
            copies[id(value)] = rebuilt(value)
        return copies[id(value)]

    def rebuilt(old: Any) -> Any:
        parts = _parts(old)
        new = {name: of(part, name) for name, part in parts.items()}
        if isinstance(old, FunctionType) and old.__qualname__.startswith("with_extra_args_support"):
            for update in (getattr(part, "update", None) for part in new.values()):
                if isinstance(getattr(update, "__self__", None), optax.MultiSteps):
                    return update
        return old if all(map(operator.is_, new.values(), parts.values())) else _with(old, new)

    return of(optax.with_extra_args_support(optimizer))


def _parts(holder: Any) -> dict[Any, Any]:
    """What an optimizer, or a piece of one, holds."""
    if isinstance(holder, FunctionType) and (holder.__module__ or "").startswith("optax."):
        with contextlib.suppress(ValueError):  # A name that was never bound.
            cells = (cell.cell_contents for cell in holder.__closure__ or ())
            return dict(zip(holder.__code__.co_freevars, cells, strict=True))
    if isinstance(holder, MethodType):
        return {"self": holder.__self__}
    if isinstance(holder, optax.MultiSteps):
        return vars(holder)
    if type(holder) in (tuple, list) or isinstance(holder, optax.GradientTransformation):
        return dict(enumerate(holder))
    return holder if type(holder) is dict else {}


def _with(holder: Any, parts: dict[Any, Any]) -> Any:
    """A copy with other `_parts`."""
    if isinstance(holder, FunctionType):
        cells = tuple(map(CellType, parts.values()))
        new = FunctionType(holder.__code__, holder.__globals__, None, holder.__defaults__, cells)
        new.__kwdefaults__ = holder.__kwdefaults__
        return new
    if isinstance(holder, MethodType):
        return MethodType(holder.__func__, parts["self"])
    if isinstance(holder, optax.MultiSteps):
        vars(other := copy.copy(holder)).update(parts)
        return other
    if isinstance(holder, optax.GradientTransformation):
        return type(holder)(*parts.values())
    return parts if isinstance(holder, dict) else type(holder)(parts.values())


def _for(mask: Any, params: Params) -> PyTree:
    """A mask, or the one that a function gives, in a structure that fits these params."""
    if callable(mask) and (jax.tree_util.all_leaves([mask]) or not _is_module_of(mask, params)):
        mask = mask(params)
    with contextlib.suppress(ValueError, TypeError):
        jax.tree.map(lambda *_: None, mask, params)
        return mask
    paths, entries = list(by_path(params)), _entries(mask, params)
    if missing := [path for path in paths if path not in entries]:
        raise ValueError(
            f"The optimizer's mask or labels have no entry for {listing(missing)}, only for "
            f"{listing(by_path(mask))}. Make them from model.params, or pass a function of the "
            "params, such as mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params)."
        )
    return replace_by_path(params, entries)


def _is_module_of(mask: Any, params: Params) -> bool:
    """A mask that was made from an Equinox module can be called too, but is no function."""
    return not by_path(params) or bool(_entries(mask, params))


def _entries(mask: PyTree, params: Params) -> dict[str, Any]:
    """The mask's entry for each path that has one. A LoRA factor takes its matrix's."""
    given, paths = by_path(mask), list(by_path(params))
    # Flax's variables hold their array as `value`.
    given = {path.removesuffix("/value"): entry for path, entry in given.items()} | given

    def matched(extra: str, stage: str) -> dict[str, Any]:
        found = {}
        for path in paths:
            own = path.removeprefix(stage)
            names = (join(extra, layer) for layer in (own, *above(own)) if layer)
            if nearest := next((name for name in names if name in given), None):
                found[path] = given[nearest]
        return found

    # The mask may be made from all of linen's variables, be put in a list, or be for one stage.
    stages = {path.partition("/")[0] + "/" for path in paths}
    extras = ["", "params", *["0"] * (type(mask) is list and len(mask) == 1)]
    tries = itertools.product(extras, ["", *stages] if len(stages) == 1 else [""])
    return max(itertools.starmap(matched, tries), key=len)
