"""What an NNX module holds or makes that is neither a `Param` nor ordinary state."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx
from jax.extend.core import JaxprEqn

from adapters._core import compat
from adapters._core.added import add_loss, collect
from adapters._core.calling import Calling
from adapters._core.jaxprs import flow, union
from adapters._core.names import is_loss_name
from adapters._core.paths import join
from adapters._core.refusals import refuse
from adapters._core.trees import PyTree, is_float

Path = tuple[Any, ...]
NOT_CARRIED = (nnx.RngState, nnx.Intermediate, nnx.Perturbation)


def is_loss(variable: Any) -> bool:
    """Whether a variable's class is called `Loss`, `KLLoss` or the like, as NNX has none."""
    return is_loss_name(type(variable).__name__)


def report_loss(path: Path, before: PyTree, after: PyTree) -> None:
    """Add what a call assigned to a loss variable, or sowed into it."""
    old = jax.tree.leaves(before)
    sown = isinstance(before, tuple) and isinstance(after, tuple)
    for value in jax.tree.leaves(after)[len(old) * sown :]:
        if not any(value is leaf for leaf in old):
            add_loss(str(path[-1]), value)


def check_new_variables(
    label: str,
    calling: Calling,
    module: nnx.Module,
    made: Mapping[Path, Any],
    call: Callable[[nnx.Module], PyTree],
) -> None:
    """Refuse the variables that a call made, if a second `call` of the module would read them."""
    for path, variable in made.items():
        if isinstance(variable, NOT_CARRIED):
            continue
        afresh = f"{label} made {join(*path)!r} during a call, so each step would start it afresh."
        fix = "Make it in __init__, or call the module once before wrapping it."
        if isinstance(variable, nnx.Param | nnx.BatchStat):
            raise ValueError(f"{afresh} {fix}")
        if "lost_state" not in calling.allow and _is_read(module, path, call):
            refuse("lost_state", calling.allow, f"{afresh} {fix}")


def _is_read(module: nnx.Module, path: Path, call: Callable[[nnx.Module], PyTree]) -> bool:
    graphdef, state = nnx.split(module)
    variables = dict(nnx.to_flat_state(state))

    def again(variable: Any) -> PyTree:
        other = nnx.merge(graphdef, nnx.from_flat_state(variables | {path: variable}), copy=True)
        with collect() as added:
            preds = call(other)
        after = nnx.to_flat_state(nnx.state(other))
        # A counter reads itself, while `sow` only keeps what it had.
        own = [v for p, v in after if p == path and not isinstance(value_of(v), tuple)]
        return preds, added, own, [v for _, v in after if is_loss(v)]

    jaxpr = jax.make_jaxpr(again)(variables[path])
    return any(flow(jaxpr, [1] * len(jaxpr.in_avals)))


def value_of(variable: Any) -> Any:
    """The value of a variable as it is stored, or an attribute that is a bare array."""
    return compat.raw_value(variable) if isinstance(variable, nnx.Variable) else variable


def refuse_untrained_loss(label: str, calling: Calling, path: Path) -> None:
    """Refuse a value that is called a loss, and that was sown where no loss can read it."""
    if is_loss_name(str(path[-1])) and calling.borrower is None:
        refuse(
            "lost_state",
            calling.allow,
            f"{label} keeps {join(*path)!r} in a variable that is not added to the loss. Give that "
            "a class called Loss, or call adapters.add_loss. To log it only, call "
            "adapters.add_metric.",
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
