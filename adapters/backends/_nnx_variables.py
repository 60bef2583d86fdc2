"""What an NNX module holds or makes that is neither a `Param` nor ordinary state."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx
from jax.extend.core import JaxprEqn

from adapters._core.added import add_loss, collect
from adapters._core.errors import warn
from adapters._core.jaxprs import flow, union
from adapters._core.paths import join
from adapters._core.trees import PyTree, is_float

Path = tuple[Any, ...]
NOT_CARRIED = (nnx.RngState, nnx.Intermediate, nnx.Perturbation)


def is_loss(variable: Any) -> bool:
    """Whether a variable's class is called `Loss`, `KLLoss` or the like, as NNX has none."""
    return type(variable).__name__.lower().endswith(("loss", "losses"))


def report_loss(path: Path, before: PyTree, after: PyTree) -> None:
    """Add what a call assigned to a loss variable, or sowed into it."""
    old = jax.tree.leaves(before)
    sown = isinstance(before, tuple) and isinstance(after, tuple)
    for value in jax.tree.leaves(after)[len(old) * sown :]:
        if not any(value is leaf for leaf in old):
            add_loss(str(path[-1]), value)


def check_new_variable(label: str, path: Path, variable: Any) -> None:
    """Raise or warn for a variable that a call made, since the next call starts without it."""
    made = f"{label} made {join(*path)!r} during a call, so each step would start it afresh."
    if isinstance(variable, nnx.Param | nnx.BatchStat):
        raise ValueError(f"{made} Make it in __init__, or call the module once before wrapping it.")
    if isinstance(variable, nnx.Variable) and not isinstance(variable, NOT_CARRIED):
        warn(
            f"{made} To keep it, make it in __init__. To add it to the loss, use "
            "adapters.add_loss or a variable class called Loss. If it is only there to be looked "
            "at, make it an nnx.Intermediate."
        )


def acting_as_weights(
    bare: Mapping[Path, jax.Array], call: Callable[[dict[Path, jax.Array]], tuple[PyTree, PyTree]]
) -> list[Path]:
    """The bare arrays that a gradient would reach, and that the module itself never changes.

    `call` gives the module's outputs for values of these arrays, and their values afterwards.
    """

    def traced(values: list[jax.Array]) -> PyTree:
        with collect() as added:
            preds, after = call(dict(zip(bare, values, strict=True)))
        return [after[path] for path in bare], preds, added.losses

    def differentiable(equation: JaxprEqn, marks: list[int]) -> int | None:
        stops = equation.primitive.name == "stop_gradient"
        return 0 if stops or not any(is_float(v.aval) for v in equation.outvars) else None

    jaxpr = jax.make_jaxpr(traced)(list(bare.values())).jaxpr
    read = union(flow(jaxpr, [1 << i for i in range(len(bare))], differentiable)[len(bare) :])
    same = [new is old for new, old in zip(jaxpr.outvars, jaxpr.invars, strict=False)]
    return [path for i, path in enumerate(bare) if same[i] and read >> i & 1]
