"""Recomputing activations in the backward pass instead of keeping them."""

from typing import Any

import jax

from adapters._core.added import collect, pass_on
from adapters._core.contract import Adapter, Call, OutputStates, Wrapper
from adapters._core.trees import Params, PyTree, States


class Remat(Wrapper):
    """Runs the module under `jax.checkpoint`."""

    def __init__(self, inner: Adapter, policy: Any) -> None:
        if policy is not True and not callable(policy):
            raise ValueError(
                f"remat={policy!r} is not a valid choice. Choose from: False, True, or a policy "
                "from jax.checkpoint_policies."
            )
        super().__init__(inner)
        self._policy = policy

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            def forward(params: Params) -> Any:
                with collect() as added:
                    out = self.inner.apply(params, states, training, rng)(*args, **kwargs)
                return out.preds, out.states, added

            policy = None if self._policy is True else self._policy
            preds, new_states, added = jax.checkpoint(forward, policy=policy)(params)
            pass_on(added)
            return OutputStates(preds, params, new_states)

        return call

    @property
    def stages(self) -> dict[str, Adapter]:
        return {name: Remat(stage, self._policy) for name, stage in super().stages.items()}
