"""A model in one line."""

import math
from collections.abc import Mapping
from typing import Any

import jax

from adapters._core.contract import Adapter
from adapters._core.foreign import ForeignOptimizer
from adapters._core.injection import name_of
from adapters._core.text import printable
from adapters._core.trees import Params


def describe(
    kind: str, adapter: Adapter, options: Mapping[str, Any], params: Params, step: int
) -> str:
    """The `repr` of a model whose class is called `kind`."""
    parts = [repr(adapter)]
    for name in ("loss", "metrics", "optimizer"):
        if options[name] is not None:
            parts.append(f"{name}={_named(options[name])}")
    if params is not None:
        parts.append(f"{sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params)):,} params")
    return printable(f"<{kind} of {', '.join(parts)}, step {step:,}>")


def _named(given: Any) -> str:
    if isinstance(given, Mapping):
        return "{" + ", ".join(f"{key!r}: {_named(item)}" for key, item in given.items()) + "}"
    if type(given) is tuple or isinstance(given, list):
        return "[" + ", ".join(map(_named, given)) + "]"
    if given is None or isinstance(given, str | ForeignOptimizer):
        return repr(given)
    if type(given).__module__.startswith("optax"):  # Its optimizers do not know their names.
        return "optax"
    return name if isinstance(name := getattr(given, "name", None), str) else name_of(given)
