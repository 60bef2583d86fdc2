"""The callbacks of one call, addressed as one."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from adapters._core import devices
from adapters._core.errors import NonFiniteError
from adapters._core.foreign import translated
from adapters._core.monitored import Monitored
from adapters.callbacks._base import HOOKS, Callback, Logs
from adapters.callbacks._history import History

_ALIASES = {"on_train_batch_begin": "on_batch_begin", "on_train_batch_end": "on_batch_end"}
_STOPS = {"test": "stop_evaluating", "predict": "stop_predicting"}


class CallbackList:
    """Checks what was passed as `callbacks=`, and gives each its model and params.

    An object that is not a `Callback` is accepted if it has a hook, and may lack the rest.
    """

    def __init__(self, callbacks: Any, model: Any, params: dict[str, Any]) -> None:
        self.callbacks, self._model = as_list(callbacks), model
        self.call("set_model", model)
        self.call("set_params", params)

    def call(self, hook: str, *args: Any) -> None:
        only_history = all(type(callback) is History for callback in self.callbacks)
        around = None if only_history else getattr(self._model, "_in_hook", None)
        with around("_batch_" in hook) if around else contextlib.nullcontext():
            for callback in self.callbacks:
                name = hook if getattr(callback, hook, None) else _ALIASES.get(hook, hook)
                if (method := getattr(callback, name, None)) is not None:
                    with devices.restored():
                        method(*args)

    def begin(self, kind: str) -> None:
        """Start a pass of "test" or "predict", which no earlier request to stop applies to."""
        if self._model is not None:
            setattr(self._model, _STOPS[kind], False)
        self.call(f"on_{kind}_begin", {})

    def wants_to_stop(self, kind: str) -> bool:
        """Whether a callback has asked to end such a pass."""
        return bool(getattr(self._model, _STOPS[kind], False))

    def wants_batches(self, kind: str) -> bool:
        """Whether any callback has work to do at each batch of "train", "test" or "predict"."""
        return wants_batches(self.callbacks, kind)

    def may_change_data(self, within: str | None = None) -> bool:
        """Whether a hook runs the user's own code, at all or `within` a pass of this kind."""
        theirs = [callback for callback in self.callbacks if _is_users(callback)]
        if within is None:
            return bool(theirs)
        between = ("on_log", "on_test_begin", "on_test_end") if within == "train" else ()
        acts = (_overrides(callback, hook) for callback in theirs for hook in between)
        return any(acts) or wants_batches(theirs, within)

    def monitored(self) -> list[Monitored]:
        """The logs that the callbacks act on. An ensemble's `Members` has a list of them."""
        return jax.tree.leaves([getattr(one, "_monitored", None) for one in self.callbacks])

    @contextlib.contextmanager
    def restoring_best(self) -> Iterator[None]:
        """After a `NonFiniteError` in this block, bring back any best weights and say so in it."""
        try:
            yield
        except NonFiniteError as error:
            self.call("_after_nonfinite", error)
            raise

    def periods(self) -> set[int]:
        """The numbers of batches whose metrics some callback wants, apart from the logs."""
        return {callback._period for callback in self._ours()}  # noqa: SLF001

    def call_period(self, batches: int, step: int, logs: Logs) -> None:
        for callback in self._ours():
            if callback._period == batches:  # noqa: SLF001
                callback._on_period(step, logs)  # noqa: SLF001

    def get_state(self, *, live: bool = False) -> dict[str, Any]:
        """The states of the callbacks, in a list for each class name.

        With `live`, a history gives its growing lists instead of copies: use them at once.
        """
        groups = self._by_class().items()
        return {name: [_state_of(each, live) for each in group] for name, group in groups}

    def copy_state(self) -> dict[str, Any]:
        """Like `get_state`, with containers and NumPy arrays that later hooks do not change."""
        return jax.tree.map(lambda a: a.copy() if type(a) is np.ndarray else a, self.get_state())

    def set_state(self, state: Mapping[str, Any]) -> None:
        for name, group in self._by_class().items():
            for callback, own in zip(group, state.get(name, ()), strict=False):
                if own and hasattr(callback, "set_state"):
                    callback.set_state(own)

    def close(self) -> None:
        """Let every callback release what it holds, even if one of them fails to."""
        with contextlib.ExitStack() as stack:
            for callback in self._ours():
                stack.callback(callback._close)  # noqa: SLF001

    def _ours(self) -> list[Callback]:
        return [callback for callback in self.callbacks if isinstance(callback, Callback)]

    def _by_class(self) -> dict[str, list[Any]]:
        groups: dict[str, list[Any]] = {}
        for callback in self.callbacks:
            groups.setdefault(type(callback).__name__, []).append(callback)
        return groups


def _is_users(callback: Any) -> bool:
    """Whether a callback, or one that it runs, is other than a stock one of ours or Keras's."""
    kind = type(callback)
    if kind.__module__.partition(".")[0] not in ("adapters", "keras"):
        return True
    # A translated callback and an ensemble's `Members` hold others, in these attributes.
    held = jax.tree.leaves([vars(callback).get(name) for name in ("_callback", "_own")])
    return kind.__name__ == "LambdaCallback" or any(map(_is_users, held))


def _has_hooks(value: Any) -> bool:
    return isinstance(value, Callback) or any(hasattr(value, hook) for hook in HOOKS)


def wants_batches(callbacks: Iterable[Any], kind: str) -> bool:
    hooks = [f"on_{kind}_batch_begin", f"on_{kind}_batch_end"]
    hooks += [_ALIASES[hook] for hook in hooks if hook in _ALIASES]
    return any(_overrides(callback, hook) for callback in callbacks for hook in hooks)


def as_list(callbacks: Any) -> list[Any]:
    """What was passed as `callbacks=`, checked, and with Keras's translated into ours."""
    return [translated("callback", callback) for callback in listed(callbacks)]


def listed(callbacks: Any) -> list[Any]:
    """What was passed as `callbacks=`, checked, and still in its own library's form."""
    if callbacks is None:
        return []
    several = isinstance(callbacks, Iterable) and not isinstance(callbacks, str | Mapping)
    found = list(callbacks) if several and not _has_hooks(callbacks) else [callbacks]
    for callback in found:
        if isinstance(callback, type):
            name = callback.__name__
            raise TypeError(f"callbacks got the class {name}, not an instance. Pass {name}(...).")
        if not _has_hooks(callback):
            fix = (
                "Wrap a function: adapters.callbacks.LambdaCallback(on_epoch_end=function)."
                if callable(callback)
                else "Pass a list of adapters.callbacks.Callback objects."
            )
            raise TypeError(f"callbacks got {callback!r}, which is not a callback. {fix}")
    return found


def _overrides(callback: Any, hook: str) -> bool:
    """Whether a callback has its own `hook`, with work to do."""
    method = getattr(callback, hook, None)
    function = getattr(method, "__func__", method)
    return function not in (None, getattr(Callback, hook), *getattr(callback, "_idle", ()))


def _state_of(callback: Any, live: bool) -> dict[str, Any]:
    if live and type(callback) is History:
        return callback._state()  # noqa: SLF001
    state = callback.get_state() if hasattr(callback, "get_state") else {}
    if not isinstance(state, dict):
        raise TypeError(
            f"{type(callback).__name__}.get_state() must return a dict, got {state!r}. "
            'Return, for example, {"count": self.count}.'
        )
    return state
