"""Which of its states a call of a module reads, and which it writes."""

from collections.abc import Callable

import jax
from jax.extend.core import JaxprEqn

from adapters._core.added import collect
from adapters._core.compat import jaxprs_in_params
from adapters._core.contract import OutputStates
from adapters._core.jaxprs import flow, union
from adapters._core.paths import by_path
from adapters._core.trees import PyTree, States

_COPIES = ("convert_element_type", "copy", "stage", "broadcast_in_dim", "slice", "squeeze")


def state_use(call: Callable[[States], OutputStates], states: States) -> tuple[set[str], set[str]]:
    """The paths of the states that reach the outputs, and of those that the call changes."""

    def traced(states: States) -> PyTree:
        with collect() as added:
            out = call(states)
        return out.states, out.preds, added

    def computed(equation: JaxprEqn, marks: list[int]) -> int | None:
        is_copy = equation.primitive.name in _COPIES or any(jaxprs_in_params(equation.params))
        return None if is_copy else union(marks) | 1

    bits = {path: 2 << place for place, path in enumerate(by_path(states))}
    marks = flow(jax.make_jaxpr(traced)(states), list(bits.values()), computed)
    outputs = union(marks[len(bits) :])
    written = {path for path, mark in zip(bits, marks, strict=False) if mark != bits[path]}
    return {path for path in bits if outputs & bits[path]}, written
