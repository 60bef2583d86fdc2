"""Modules of any frameworks, one after another."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

from adapters._core import contract
from adapters._core.batch import call_with
from adapters._core.contract import Adapter, BoundModule, Call, LayerOutputs, OutputStates, Weights
from adapters._core.errors import listing, suggestion
from adapters._core.keys import named_key
from adapters._core.paths import join
from adapters._core.registry import adapt
from adapters._core.trees import Params, PyTree, States


def chain(**stages: Any) -> "Chain":
    """Join modules of any frameworks into one, which feeds each stage's output to the next.

    A tuple is passed on as positional arguments, and a dict by name, or whole to a stage that
    takes one input. Params and states are dicts by stage name. `to_module()` gives a callable
    whose `stages` holds each framework's own object.

    Args:
        **stages: The modules in order, each under the name that starts its paths.

    Returns:
        An adapter, whose `stages` holds the adapter of each stage.

    >>> list(chain(double=lambda x: 2 * x, shift=lambda x: x + 1).stages)
    ['double', 'shift']
    """
    if not stages:
        raise ValueError("chain needs at least one stage. Write chain(backbone=a, head=b).")
    adapted = {}
    for name, stage in stages.items():
        if not name or "/" in name:
            raise ValueError(f"A stage's name is one part of a path, with no '/', got {name!r}.")
        try:
            adapted[name] = adapt(stage)
        except Exception as error:
            error.add_note(f"In stage {name!r} of the chain.")
            raise
    return Chain(adapted)


class Chain(Adapter):
    """What `chain` returns."""

    def __init__(self, stages: dict[str, Adapter]) -> None:
        self.stages = stages

    def init(self, rng: jax.Array) -> Call:
        return self._through(lambda name, stage: stage.init(named_key(rng, name)))

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        def applied(name: str, stage: Adapter) -> Call:
            return stage.apply(*_of(name, params, states), training, named_key(rng, name))

        return self._through(applied)

    def to_module(self, params: Params, states: States) -> "BoundChain":
        return BoundChain(self, params, states)

    def initial_weights(self) -> Weights | None:
        known = {name: own for name, s in self.stages.items() if (own := s.initial_weights())}
        return _by_stage(known) if len(known) == len(self.stages) else None

    def input_signature(self) -> inspect.Signature | None:
        return next(iter(self.stages.values())).input_signature()

    def layer_path(self, state_path: str) -> str:
        name, _, rest = state_path.partition("/")
        return join(name, self.stages[name].layer_path(rest))

    def layer_outputs(self, params: Params, states: States) -> Callable[..., LayerOutputs]:
        def call(*args: PyTree, **kwargs: PyTree) -> LayerOutputs:
            outputs = {}

            def recording(name: str, stage: Adapter) -> Call:
                def run(*args: PyTree, **kwargs: PyTree) -> OutputStates:
                    weights = _of(name, params, states)
                    for path, output in stage.layer_outputs(*weights)(*args, **kwargs).items():
                        outputs[join(name, path)] = output
                    out = stage.apply(*weights, False, jax.random.key(0))(*args, **kwargs)
                    outputs[name] = out.preds
                    return out

                return run

            self._through(recording)(*args, **kwargs)
            return outputs

        return call

    def _starting_from(self, params: Params, states: States) -> Adapter:
        for what, given in (("params", params), ("states", states)):
            if given is not None and not isinstance(given, Mapping):
                raise TypeError(
                    f"The {what} of a chain are a dict by stage name, got {type(given).__name__}. "
                    f"The stages are: {listing(self.stages)}."
                )
            for name in given or ():
                if name not in self.stages:
                    raise ValueError(
                        f"The given {what} have the key {name!r}, which is no stage of the chain."
                        f"{suggestion(name, self.stages)} The stages are: {listing(self.stages)}."
                    )
        stages = dict(self.stages)
        for name, stage in self.stages.items():
            weights = _of(name, params, states)
            if any(part is not None for part in weights):
                stages[name] = contract.starting_from(stage, *weights)
        return Chain(stages)

    def _through(self, function_of: Callable[[str, Adapter], Call]) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            x: Any = None
            weights: dict[str, Weights] = {}
            for name, stage in self.stages.items():
                f, signature = function_of(name, stage), stage.input_signature()
                try:
                    out = call_with(f, signature, x) if weights else f(*args, **kwargs)
                except Exception as error:
                    error.add_note(f"In stage {name!r} of the chain.")
                    raise
                x, weights[name] = out.preds, (out.params, out.states)
            return OutputStates(x, *_by_stage(weights))

        return call


class BoundChain(BoundModule):
    """A chain with its weights: call it on inputs, wrap it in a new `Model`, or take it apart."""

    adapter: Chain

    @property
    def stages(self) -> dict[str, Any]:
        """Each stage as its framework's own object, by name."""
        stages, weights = self.adapter.stages, (self.params, self.states)
        return {name: stage.to_module(*_of(name, *weights)) for name, stage in stages.items()}


def _of(name: str, params: Params, states: States) -> Weights:
    return (params or {}).get(name), (states or {}).get(name)


def _by_stage(weights: dict[str, Weights]) -> Weights:
    params = {name: pair[0] for name, pair in weights.items()}
    states = {name: pair[1] for name, pair in weights.items()}
    return (
        params if any(part is not None for part in params.values()) else None,
        states if any(part is not None for part in states.values()) else None,
    )
