"""Subclasses of `adapters.Module`."""

from collections.abc import Callable
from typing import Any

from adapters._core.added import collect
from adapters._core.call_config import Modes
from adapters._core.contract import OutputStates
from adapters._core.injection import Request
from adapters._core.paths import join
from adapters._core.trees import Params, States, named_key
from adapters.backends._base import Backend
from adapters.backends._layers import Path, nested
from adapters.nn._module import Module, call_method, label_of, own_call
from adapters.nn._run import Run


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
        preds, first = self._call(None, None, request._replace(training=True))
        with collect():
            _, second = self._call(nested(first.params), nested(first.states), request)
        _check_same_owners(first.origins, second.origins, "otherwise")
        self._makers.update(first.origins | second.origins)
        return OutputStates(preds, nested(second.params), nested(second.states))

    def _apply(self, params: Params, states: States, request: Request) -> OutputStates:
        preds, run = self._call(params, states, request)
        if self._calling.is_side_call:
            _check_same_owners(self._makers, run.origins, f"in {self._calling.method}")
        return OutputStates(preds, params, nested(run.states))

    def _call(self, params: Params, states: States, request: Request) -> tuple[Any, Run]:
        modes = Modes(self._calling, request.training, params, request.held)
        run = Run(params, states, request, modes, request.record)
        args, kwargs = request.bind(self._injector, rng=named_key(request.rng, "/"))
        with run.open():
            if self._calling.method is None:
                return self._module(*args, **kwargs), run
            return call_method(self._module, self._forward(), args, kwargs), run


def _check_same_owners(first: dict[Path, str], second: dict[Path, str], when: str) -> None:
    """Inline layers are numbered as they are called, so one that is skipped shifts the rest."""
    for path, origin in second.items():
        if first.get(path, origin) != origin:
            raise ValueError(
                f"{join(*path)!r} belongs to the module made at {first[path]} in training, but "
                f"to the one made at {origin} {when}. Give a layer that runs in one mode or "
                "method only a name of its own (name=...), or make it in __init__."
            )
