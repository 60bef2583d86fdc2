"""Subclasses of `adapters.Module`."""

import inspect
from collections.abc import Callable
from typing import Any

import jax

from adapters._core.added import collect
from adapters._core.contract import Adapter, Call, LayerOutputs, OutputStates
from adapters._core.injection import Request
from adapters._core.keys import named_key
from adapters._core.paths import join
from adapters._core.trees import Params, PyTree, States
from adapters.backends._layers import Recorder
from adapters.backends._weights import nested
from adapters.nn._module import Module, call_injector
from adapters.nn._run import Run


class ModuleAdapter(Adapter):
    """`params` and `states` are dicts within dicts, by submodule and parameter name."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._injector = call_injector(module)

    def init(self, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            # Each mode may use layers that the other does not.
            request = Request(args, kwargs, True, rng, initializing=True)
            preds = self._call(first := Run(None, None, request))
            made = nested(first.params), nested(first.states)
            second = Run(*made, request._replace(training=False))
            with collect():
                self._call(second)
            _check_same_owners(first, second)
            return OutputStates(preds, nested(second.params), nested(second.states))

        return call

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            run = Run(params, states, Request(args, kwargs, training, rng))
            preds = self._call(run)
            return OutputStates(preds, params, nested(run.states))

        return call

    def input_signature(self) -> inspect.Signature:
        return self._injector.inputs()

    def layer_outputs(self, params: Params, states: States) -> Callable[..., LayerOutputs]:
        def call(*args: PyTree, **kwargs: PyTree) -> LayerOutputs:
            request = Request(args, kwargs, False, jax.random.key(0))
            run, recorder = Run(params, states, request), Recorder()
            run.record = recorder.record
            self._call(run)
            return recorder.outputs()

        return call

    def _call(self, run: Run) -> Any:
        args, kwargs = run.request.bind(self._injector, rng=named_key(run.request.rng, "/"))
        with run.open():
            return self._module(*args, **kwargs)


def _check_same_owners(training: Run, inference: Run) -> None:
    """Inline layers are numbered as they are called, so one that is skipped shifts the rest."""
    for path, origin in inference.origins.items():
        if training.origins.get(path, origin) != origin:
            raise ValueError(
                f"{join(*path)!r} belongs to the module made at {training.origins[path]} in "
                f"training, but to the one made at {origin} otherwise. Give a layer that runs in "
                "one mode only a name of its own (name=...), or make it in __init__."
            )
