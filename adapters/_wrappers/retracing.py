"""Calling a module under a transform, as `precision`, `remat` and `lora` do."""

from collections.abc import Callable, Collection
from typing import TypeAlias

import jax

from adapters._core.added import Added, collect, pass_on
from adapters._core.contract import Call, OutputStates
from adapters._core.paths import replace_by_path
from adapters._core.trees import Params, Preds, PyTree, States

Results: TypeAlias = tuple[Preds, States, Added]
Forward: TypeAlias = Callable[..., Results]
"""One call of a module, as a function of some of its weights."""


def call_under(
    transform: Callable[[Forward], Results],
    apply: Callable[[Params], Call],
    params: Params,
    paths: Collection[str] = (),
) -> Call:
    """`apply(params)`, run by a transform that passes it the weights at these paths.

    What the module adds leaves the transform as a result, and is added again outside.
    """

    def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
        def forward(*weights: jax.Array) -> Results:
            given = replace_by_path(params, dict(zip(paths, weights, strict=True)))
            with collect() as added:
                out = apply(given)(*args, **kwargs)
            return out.preds, out.states, added

        preds, states, added = transform(forward)
        pass_on(added)
        return OutputStates(preds, params, states)

    return call
