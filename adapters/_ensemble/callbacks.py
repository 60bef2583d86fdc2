"""An ensemble's members during a `fit`: their own callbacks, and which of them still train."""

import contextlib
import copy
import itertools
import os
import types
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from adapters._core.errors import NonFiniteError, warn
from adapters._core.foreign import is_foreign
from adapters._core.paths import parts_of
from adapters._ensemble.engine import FOR_EVER, EnsembleEngine
from adapters.callbacks import Callback, LearningRateScheduler
from adapters.callbacks._base import Logs, of_member, scalars
from adapters.callbacks._list import CallbackList, wants_batches
from adapters.callbacks._monitor import Monitoring
from adapters.callbacks._progress import speaking_for

_FIELD = "{member}"


def is_for_each(callback: Any) -> bool:
    """Whether a callback watches or steers one model, so that each member needs its own."""
    return isinstance(callback, Monitoring | LearningRateScheduler) or is_foreign(callback)


class Copies:
    """The members' own copies of a callback. They outlast a `fit`, since they may keep a best."""

    def __init__(self, callback: Any, count: int) -> None:
        self._callback, model = callback, getattr(callback, "model", None)
        self._copies = [copy.deepcopy(callback, {id(model): None}) for _ in range(count)]
        self._known = self._contents()

    def current(self) -> list[Any]:
        """The copies, with each attribute that the user has assigned or changed since last time."""
        callback, model = self._callback, getattr(self._callback, "model", None)
        given, now = vars(callback), self._contents()
        changed = {n: given[n] for n in now if not _are_same(now[n], self._known.get(n, []))}
        paths = {name: os.fspath(given[name]) for name in given.keys() & {"filepath", "filename"}}
        for name, path in paths.items():
            if _FIELD not in path:
                raise ValueError(
                    f"Each member gets a {type(callback).__name__} of its own, and all would write "
                    f"to {path!r}. Put {_FIELD} in its {name}, for the member's number."
                )
        for number, own in enumerate(self._copies):
            vars(own).update(copy.deepcopy(changed, {id(model): None, id(callback): own}))
            vars(own).update({n: path.replace(_FIELD, str(number)) for n, path in paths.items()})
        self._known = now
        return self._copies

    def _contents(self) -> dict[str, list[Any]]:
        apart = [self._callback, getattr(self._callback, "model", None)]
        return {name: _held_by(value, apart) for name, value in vars(self._callback).items()}


def _held_by(value: Any, apart: list[Any]) -> list[Any]:
    """`value` and all that it holds, but for what lies within the objects `apart`."""
    found, seen = [value], set(map(id, apart))
    for one in found:
        if id(one) not in seen and not isinstance(one, type | types.ModuleType | jax.Array):
            seen.add(id(one))
            is_array = isinstance(one, np.ndarray)
            found += [one.tobytes()] if is_array else [part for _, part in parts_of(one)]
    return found


def _are_same(a: list[Any], b: list[Any]) -> bool:
    pairs = zip(a, b, strict=False)
    return len(a) == len(b) and all(
        x is y or (type(x) is type(y) is bytes and x == y) for x, y in pairs
    )


class Members(Callback):
    """Tells each member's callbacks of its own metrics, and holds those that stop or diverge.

    The name of the class and the keys of its state are the saved format.
    """

    def __init__(
        self,
        engine: EnsembleEngine,
        models: Sequence[Any],
        own: Sequence[list[Any]],
        others: list[Any],
    ) -> None:
        self._engine, self._models, self._own, self._others = engine, models, own, others
        self._latest: list[Logs] = []
        self._diverged: set[int] = set()
        self._finished: set[int] = set()

    @property
    def latest_logs(self) -> list[Logs]:
        """For each member, the latest metrics of its present weights. Empty until `fit` begins."""
        spoiled = {number for number in self._diverged if not self._best_values(number)}
        return [{} if number in spoiled else own for number, own in enumerate(self._latest)]

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        alone = {name: value for name, value in params.items() if name != "members"}
        self._lists = list(map(CallbackList, self._own, self._models, itertools.repeat(alone)))
        self._monitored = self._lists[0].monitored()
        own, self._idle = self._lists[0].callbacks, ()
        if not wants_batches([*own, *self._others], "train"):
            self._idle += Members.on_train_batch_begin, Members.on_train_batch_end
        if not wants_batches(own, "test"):
            self._idle += Members.on_test_batch_begin, Members.on_test_batch_end

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if not self.params["resumed"]:
            self._engine.begin()
        for model in self._models:
            model.stop_training = False
        self._latest = [{} for _ in self._models]
        for number in range(len(self._models)):
            self._call(number, "on_train_begin", {})
        self._hold()

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._call_training("on_epoch_begin", epoch, logs={})

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._call_training("on_train_batch_begin", batch, logs={})

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._call_training("on_train_batch_end", batch, logs=logs or {})

    def on_test_begin(self, logs: Logs | None = None) -> None:
        self._call_validating("on_test_begin", logs=logs)

    def on_test_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._call_validating("on_test_batch_begin", batch, logs=logs)

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._call_validating("on_test_batch_end", batch, logs=logs)

    def on_test_end(self, logs: Logs | None = None) -> None:
        self._call_validating("on_test_end", logs=logs)

    def on_log(self, step: int, logs: Logs | None = None) -> None:
        self._call_training("on_log", step, logs=logs or {})

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._call_training("on_epoch_end", epoch, logs=logs or {})
        if (most := self.params.get("max_steps")) is not None:
            steps = self._engine.state.number("rest/step")
            self._finished = {number for number, step in enumerate(steps) if step >= most}
            self._hold()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._note_diverged()
        for number in self._engine.state.spoiled_members():
            self._mark_diverged(number, "its weights are not finite")
        for number, own in enumerate(self.latest_logs):
            self._call(number, "on_train_end", dict(own))

    def get_state(self) -> dict[str, Any]:
        return {
            "callbacks": [own.get_state() for own in self._lists],
            "stopped": [bool(model.stop_training) for model in self._models],
            "figures": [dict(own) for own in self._latest],
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._latest = state["figures"]
        for number, model in enumerate(self._models):
            model.stop_training = state["stopped"][number]
            self._lists[number].set_state(state["callbacks"][number])
        self._hold()

    def _before_steps(self) -> None:
        self._hold()  # A resumed epoch has put back the checkpoint's `until`.

    def _after_nonfinite(self, error: Exception) -> None:
        told = Exception()  # A note for each member would bury the error.
        for own in self._lists:
            own.call("_after_nonfinite", told)
        if hasattr(told, "__notes__"):
            error.add_note("EarlyStopping: Restored the best weights of each member that had any.")

    def _close(self) -> None:
        with contextlib.ExitStack() as stack:
            for own in self._lists:
                stack.callback(own.close)

    def _call_training(self, hook: str, *when: int, logs: Logs) -> None:
        """Call a hook of each member that still trains, and note the metrics of its weights."""
        self._note_diverged()
        for number in self._training():
            own, best = of_member(logs, number, len(self._models)), self._best_values(number)
            self._call(number, hook, *when, own)
            if not best or best != self._best_values(number):
                self._latest[number] |= scalars(own)
        self._hold()

    def _call_validating(self, hook: str, *when: int, logs: Logs | None) -> None:
        self._note_diverged()
        for number in self._training():
            self._call(number, hook, *when, of_member(logs or {}, number, len(self._models)))

    def _call(self, number: int, hook: str, *arguments: Any) -> None:
        if not self._own[number]:
            return
        try:
            with speaking_for(f"Member {number}"):
                self._engine.names.noted(number, self._lists[number].call)(hook, *arguments)
        except NonFiniteError as error:
            if len(self._diverged | {number}) == len(self._models):
                raise
            self._models[number].stop_training = True
            self._lists[number].call("_after_nonfinite", error)
            self._mark_diverged(number, "its weights or its monitored value are not finite")

    def _best_values(self, number: int) -> list[Any]:
        """The best value so far of each callback that will bring back the weights that had it."""
        return [
            one.best for one in self._own[number] if getattr(one, "restore_best_weights", False)
        ]

    def _training(self) -> list[int]:
        stopped = {number for number, model in enumerate(self._models) if model.stop_training}
        return sorted({*range(len(self._models))} - stopped - self._diverged - self._finished)

    def _note_diverged(self) -> None:
        for number in np.flatnonzero(self._engine.state.number("diverged")).tolist():
            self._mark_diverged(number, "its loss is not finite")

    def _mark_diverged(self, number: int, reason: str) -> None:
        if number not in self._diverged:
            self._diverged.add(number)
            step = self._engine.state.number("rest/step")[number]
            warn(
                f"The ensemble's {self._engine.names.name(number)} has diverged: {reason} at "
                f"step {step}. It trains no further, and the others go on."
            )

    def _hold(self) -> None:
        """Tell the device who has stopped, and end the run early if nobody is left to train."""
        most = self.params.get("max_steps", FOR_EVER)
        self._engine.hold([0 if model.stop_training else most for model in self._models])
        if not self._training() and self.model.step < most:
            self.model.stop_training = True
