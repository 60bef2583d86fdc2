"""Subclasses of `adapters.Module`."""

from collections.abc import Callable
from typing import Any

from adapters._core.added import collect
from adapters._core.call_config import Modes
from adapters._core.contract import LayerOutputs, OutputStates
from adapters._core.injection import Request
from adapters._core.paths import join
from adapters._core.trees import Params, States, named_key
from adapters.backends._base import Backend
from adapters.backends._layers import Path, Recorder, nested
from adapters.nn._module import Module, call_method, label_of, own_call
from adapters.nn._run import Record, Run


class ModuleAdapter(Backend):
    """`params` and `states` are dicts within dicts, by submodule and parameter name."""

    _holds_weights = False

    def __init__(self, module: Module) -> None:
        super().__init__(label_of(module))
        self._module = module
        self._makers: dict[Path, str] = {}  # Where `init` saw the owner of each weight being made.

    def _forward(self) -> Callable[..., Any]:
        return self._method_of(self._module) if self._calling.method else own_call(self._module)

    def _init(self, request: Request) -> OutputStates:
        # Each mode may use layers that the other does not.
        first = self._run(None, None, request._replace(training=True))
        preds = self._call(first)
        second = self._run(nested(first.params), nested(first.states), request)
        with collect():
            self._call(second)
        _check_same_owners(first.origins, second.origins, "in training", "otherwise")
        self._makers.update(first.origins | second.origins)
        return OutputStates(preds, nested(second.params), nested(second.states))

    def _apply(self, params: Params, states: States, request: Request) -> OutputStates:
        preds = self._call(run := self._run(params, states, request))
        if self._calling.is_side_call:
            _check_same_owners(
                self._makers, run.origins, "in training", f"in {self._calling.method}"
            )
        return OutputStates(preds, params, nested(run.states))

    def _layer_outputs(self, params: Params, states: States, request: Request) -> LayerOutputs:
        recorder = Recorder()
        self._call(self._run(params, states, request, recorder.record))
        return recorder.outputs()

    def _run(
        self, params: Params, states: States, request: Request, record: Record | None = None
    ) -> Run:
        modes = Modes(self._calling, request.training, params, request.held)
        return Run(params, states, request, modes, record)

    def _call(self, run: Run) -> Any:
        args, kwargs = run.request.bind(self._injector, rng=named_key(run.request.rng, "/"))
        with run.open():
            if self._calling.method is None:
                return self._module(*args, **kwargs)
            return call_method(self._module, self._forward(), args, kwargs)


def _check_same_owners(first: dict[Path, str], second: dict[Path, str], *when: str) -> None:
    """Inline layers are numbered as they are called, so one that is skipped shifts the rest."""
    for path, origin in second.items():
        if first.get(path, origin) != origin:
            raise ValueError(
                f"{join(*path)!r} belongs to the module made at {first[path]} {when[0]}, but to "
                f"the one made at {origin} {when[1]}. Give a layer that runs in one mode or "
                "method only a name of its own (name=...), or make it in __init__."
            )
