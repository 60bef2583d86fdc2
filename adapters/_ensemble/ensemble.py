"""`Ensemble`: many models that train in one program. It holds arguments and documentation."""

import contextvars
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

from adapters._core.devices import all_processes
from adapters._core.errors import check_choice, listing, suggestion
from adapters._ensemble.callbacks import Copies, Members, is_for_each
from adapters._ensemble.engine import EnsembleEngine
from adapters._ensemble.members import MemberNames, values_by_name
from adapters._model.base import BaseModel, entry_point, short_traceback
from adapters._model.model import Model
from adapters._runtime.link import may_link
from adapters.callbacks._base import Logs
from adapters.callbacks._history import History
from adapters.callbacks._list import listed


class Ensemble(BaseModel, Sequence[Model]):
    """Many models that train side by side in one compiled program: seeds, or a sweep.

    Each member ends where it would have ended alone. `ensemble[i]` is an ordinary `Model`.
    `evaluate`, `predict` and `predict_batches` are those of `Model`, with the members on each
    result's first axis.

    Args:
        build: A function that returns a new `Model`. The members may differ in seed, starting
            weights and floating-point settings, but not in shapes.
        **values: For each argument of `build`, a sequence with one value for each member.
            There may be up to 10,000 members.

    Attributes:
        stop_training: A callback sets this to end `fit`, or that of a member to hold it.
    """

    _engine: EnsembleEngine

    @short_traceback
    def __init__(self, build: Callable[..., Model], /, **values: Iterable[Any]) -> None:
        if isinstance(build, Model) or not callable(build):
            raise TypeError(
                f"build must be a function that returns a Model, got {type(build).__name__}. "
                "Write, for example: Ensemble(lambda seed: Model(..., seed=seed), seed=range(8))."
            )
        if all_processes().count > 1:
            raise ValueError("An Ensemble runs in one process. Give each process one of its own.")
        named = values_by_name(values)
        self._names = names = MemberNames(named)
        apart = contextvars.copy_context()
        apart.run(may_link.set, False)
        self._models = [
            apart.run(names.noted(i, build), **{name: own[i] for name, own in named.items()})
            for i in range(len(names))
        ]
        self._require_own_models()
        self._engine = self._new_engine()
        self._last_logs: list[Logs] = []
        self._copies: dict[int, Copies] = {}
        self.stop_training = self.stop_evaluating = self.stop_predicting = False

    def __len__(self) -> int:
        return len(self._models)

    @overload
    def __getitem__(self, number: int) -> Model: ...
    @overload
    def __getitem__(self, number: slice) -> list[Model]: ...
    def __getitem__(self, number: int | slice) -> Model | list[Model]:
        return self._models[number]

    def __repr__(self) -> str:
        return f"<Ensemble of {len(self)} members, by {', '.join(self._names.columns)}>"

    def __getstate__(self) -> dict[str, Any]:
        # The members hold all there is, and each knows how to be copied.
        own = {name: value for name, value in vars(self).items() if name != "_engine"}
        return own | {"_copies": {}, "_names": vars(self._names)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _names=MemberNames({}))
        vars(self._names).update(state["_names"])
        self._engine = self._new_engine()

    @property
    def step(self) -> int:
        """How many updates are done, in the members that still train."""
        return self._engine.state.number("step") if self._engine.built else 0

    @entry_point
    def fit(self, x: Any, y: Any = None, *, callbacks: Any = None, **options: Any) -> History:
        """Train all members. Each value of the history is an array with one entry for each.

        A member that diverges or is stopped holds its weights, and its training metrics are NaN.

        Args:
            x: Inputs or a stream, as for `Model.fit`.
            y: Labels, or their key.
            callbacks: Each member gets its own copy of a callback that monitors a metric or sets
                the learning rate, and of one of Keras's. The others hear of the whole ensemble.
            **options: The other arguments of `Model.fit`.
        """
        given = listed(callbacks)
        whole = [one for one in given if not is_for_each(one)]
        each = [self._copies_of(one) for one in given if is_for_each(one)]
        own = [[copies[number] for copies in each] for number in range(len(self))]
        members = Members(self._engine, self._models, own, whole)
        try:
            return super().fit(x, y, callbacks=[*whole, members], **options)
        finally:
            self._last_logs = members.latest_logs or self._last_logs
            for member in self._engine.members:
                member.passes = self._engine.passes

    def best(self, monitor: str = "val_loss", mode: str = "auto") -> Model:
        """Return the member that ended the latest `fit` with the best value of a metric.

        If `EarlyStopping` restored a member's weights, it is their value that counts. Otherwise a
        member that diverged is passed over. `ensemble.index(member)` gives the member's number.

        Args:
            monitor: A key of the logs.
            mode: "min", "max", or "auto" to ask the loss or metric which way is better.
        """
        check_choice("mode", mode, ("auto", "min", "max"))
        keys = list({key: None for logs in self._last_logs for key in logs})
        if monitor not in keys:
            fix = f"The keys are: {listing(keys)}." if keys else "Call fit first."
            hint = suggestion(monitor, keys)
            if monitor.startswith("val_") and monitor.removeprefix("val_") in keys:
                hint = " For that, give fit validation_data or validation_split."
            raise ValueError(f"No member has a metric {monitor!r}.{hint} {fix}")
        higher = self[0]._higher_is_better(monitor) if mode == "auto" else mode == "max"  # noqa: SLF001
        if higher is None:
            raise ValueError(
                f"best cannot tell whether a higher {monitor!r} is better. "
                'Pass mode="max" or mode="min".'
            )
        values = {i: own.get(monitor, math.nan) for i, own in enumerate(self._last_logs)}
        if not (known := [number for number, value in values.items() if not math.isnan(value)]):
            raise ValueError(f"Every member's {monitor!r} is NaN, so none is best.")
        return self[(max if higher else min)(known, key=values.__getitem__)]

    def _new_engine(self) -> EnsembleEngine:
        return EnsembleEngine([model._engine for model in self._models], self._names)  # noqa: SLF001

    def _copies_of(self, callback: Any) -> list[Any]:
        """Each member's copy. Every `fit` gets the same ones: they may keep a best value."""
        if id(callback) not in self._copies:
            self._copies[id(callback)] = Copies(callback, len(self))
        return self._copies[id(callback)].current()

    def _require_own_models(self) -> None:
        seen: set[int] = set()
        for number, model in enumerate(self._models):
            if not isinstance(model, Model):
                raise TypeError(
                    f"build must return an adapters.Model, but gave {type(model).__name__} for "
                    f"{self._names.name(number)}. Wrap the module: Model(module, loss, ...)."
                )
            if id(model._engine) in seen:  # noqa: SLF001
                raise ValueError(
                    f"build returned an earlier member again for {self._names.name(number)}. "
                    "Make a new Model in each call."
                )
            seen.add(id(model._engine))  # noqa: SLF001
            model._engine.link = None  # noqa: SLF001 - in case it was made before `build` ran
