"""The adapter behind `remat=`."""

from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from adapters._core.contract import Adapter, Call, calling_of, frozen_by
from adapters._core.paths import by_path
from adapters._core.rewriting import Values, retraced
from adapters._core.trees import Params, States
from adapters._core.wrapping import Wrapper
from adapters._wrappers.remat.segments import in_segments
from adapters._wrappers.retracing import Forward, Results, call_under


class Remat(Wrapper):
    """Cuts the module's traced call into segments, and runs each under `jax.checkpoint`."""

    def __init__(self, inner: Adapter, policy: Any) -> None:
        if policy is not True and not callable(policy):
            raise ValueError(
                f"remat={policy!r} is not a valid choice. Choose from: False, True, or a policy "
                "from jax.checkpoint_policies."
            )
        super().__init__(inner)
        self._policy = policy

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        calling, frozen = calling_of(self), frozen_by(self, params)
        leaves = by_path(params).items()
        trainable = {p: leaf for p, leaf in leaves if not (p in frozen or calling.is_frozen(p))}
        weights = list(trainable.values())

        def run(jaxpr: ClosedJaxpr) -> Values:
            return in_segments(jaxpr, None if self._policy is True else self._policy, weights)

        def segmented(forward: Forward) -> Results:
            return retraced(forward, run, lambda: forward(*weights), weights)

        def apply(params: Params) -> Call:
            return self.inner.apply(params, states, training, rng)

        return call_under(segmented, apply, params, trainable)

    @property
    def stages(self) -> dict[str, Adapter]:
        return {name: Remat(stage, self._policy) for name, stage in super().stages.items()}
