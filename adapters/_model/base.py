"""`fit`, `evaluate` and `predict`: their arguments and documentation."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator, Mapping
from types import TracebackType
from typing import Any, Literal, Self, TypeVar, cast

import jax
import numpy as np

from adapters._core import devices
from adapters._core.errors import PLUMBING, package_of
from adapters._core.trees import Preds
from adapters._loops import inference
from adapters._loops.fit import Fit
from adapters._loops.fit_data import FitArguments
from adapters._loops.inference import Inference
from adapters._loops.schedule import Schedule
from adapters._model.pickling import Picklable
from adapters._runtime.engine import Engine
from adapters._saving.stores import PathLike as Path
from adapters._step.report import SKIPPED
from adapters._wrappers.call_options import method_name
from adapters.callbacks._base import Logs
from adapters.callbacks._history import Finished, History

F = TypeVar("F", bound=Callable[..., Any])


def short_traceback(function: F) -> F:
    """Leave our own frames out of what `function` raises, under JAX's switch for the same."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)  # JAX_TRACEBACK_FILTERING=off shows hidden frames.
        except BaseException as error:
            if jax.config.jax_traceback_filtering != "off":  # type: ignore[attr-defined]
                _shorten(error, set())
            raise

    return cast(F, call)


def _shorten(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    error.with_traceback(_without_our_frames(error.__traceback__))
    _shorten(error.__cause__, seen)
    _shorten(error.__context__, seen)


def _without_our_frames(whole: TracebackType | None) -> TracebackType | None:
    """Keep the first and the last frame, and others' frames unless they only relay our call."""
    entries = []
    while whole is not None:
        entries.append(whole)
        whole = whole.tb_next
    kept, hiding = [], False
    for entry in entries:
        package = package_of(entry.tb_frame)
        hiding = package == "adapters" or (hiding and package in PLUMBING)
        if not hiding or entry in (entries[0], entries[-1]):
            kept.append(entry)
    short = None
    for entry in reversed(kept):
        short = TracebackType(short, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return short


def entry_point(method: F) -> F:
    """Set the user's `jax.set_mesh` aside while the method runs, and shorten its tracebacks.

    The device of the weights is the default meanwhile, so that data and new arrays go there.
    A module that trains in place is followed before, and brought up to date afterwards.
    """

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        engine = vars(self).get("_engine")
        with contextlib.ExitStack() as stack:
            if devices.is_set():
                stack.enter_context(devices.set_aside())
                if engine is not None:
                    engine.follow_mesh()
            if (device := engine and engine.device) and device != devices.default_device():
                stack.enter_context(jax.default_device(device))
            if engine is not None and engine.link is not None:
                stack.enter_context(engine.link.during_call(engine, method.__name__))
            return method(self, *args, **kwargs)

    return cast(F, short_traceback(call))


def up_to_date(getter: F) -> F:
    """For what only reads a model: first follow a module that trains in place."""
    follow = entry_point(lambda self: None)

    @functools.wraps(getter)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(vars(self).get("_engine"), "link", None):
            follow(self)
        return getter(self, *args, **kwargs)

    return cast(F, call)


def as_asked(engine: Engine, logs: Logs, return_dict: bool | None) -> Any:
    if return_dict or (return_dict is None and "loss" not in engine.config.inherited):
        return logs
    values = _values(logs)
    if return_dict is not None:
        return values[0] if len(values) == 1 else values
    return Score(logs) if len(values) == 1 and np.ndim(values[0]) == 0 else Scores(logs)


class Scores(dict[str, Any]):
    """Logs by name, which also unpack, index and convert as Keras's list of their values does."""

    def __iter__(self) -> Iterator[Any]:
        return iter(_values(self))

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else _values(self)[key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(_values(self), dtype)


class Score(float):
    """A lone loss: the number that Keras returns, which can also be read as a dict of logs."""

    _logs: Scores
    __iter__ = None  # Or NumPy and pandas would take it for a sequence.

    def __new__(cls, logs: Logs) -> Self:
        score = super().__new__(cls, _values(logs)[0])
        score._logs = Scores(logs)
        return score

    def __reduce__(self) -> tuple[type, tuple[Logs]]:
        return Score, (dict(self._logs),)

    def __getitem__(self, key: str | int) -> Any:
        return self._logs[key]

    def __contains__(self, key: str) -> bool:
        return key in self._logs

    def __getattr__(self, name: str) -> Any:
        if name not in ("keys", "values", "items", "get"):
            raise AttributeError(f"A number has no attribute {name!r}. Pass return_dict=True.")
        return getattr(self._logs, name)


def _values(logs: Logs) -> list[Any]:
    return [value for key, value in logs.items() if key != SKIPPED]


class BaseModel(Picklable):
    """The part that `Model` and `Ensemble` share."""

    _engine: Engine
    _history: History | Finished | None = None

    @property
    def history(self) -> History | None:
        """The `History` of the latest `fit`, even one that was cut short."""
        return self._history.of(self) if isinstance(self._history, Finished) else self._history

    @history.setter
    def history(self, value: History | None) -> None:
        self._history = value

    @entry_point
    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        batch_size: int | None = None,
        epochs: int = 1,
        shuffle: bool = True,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | Literal["balanced"] | None = None,
        validation_data: Any = None,
        validation_split: float = 0.0,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Container[int] = 1,
        steps_per_epoch: int | None = None,
        initial_epoch: int = 0,
        drop_remainder: bool = False,
        callbacks: Any = None,
        verbose: str | int = "auto",
        checkpoint_dir: Path | None = None,
        checkpoint_every: int | None = None,
        max_steps: int | None = None,
        max_time: float | None = None,
        validate_every: int | None = None,
        log_every: int | None = None,
    ) -> History:
        """Train, and return the metrics of each epoch and of each log.

        Args:
            x: Arrays, a pytree of them, a data frame or a Hugging Face data set. Or a stream: an
                iterable of dicts, `(x, y)` or `(x, y, sample_weight)`, or a function that returns
                one. Or None, if the loss draws its own points.
            y: Labels, or the key or keys in `x` or its batches that hold them.
            batch_size: Rows per step, 32 by default. A stream sets its own.
            epochs: The number of the last epoch.
            shuffle: Whether to reorder the rows of arrays for each epoch.
            sample_weight: Weights per row or per element, or their key, for every loss and metric.
            class_weight: Weights by class number, multiplied into those of the training rows; or
                "balanced", which gives each class the same total, and needs arrays or a frame.
            validation_data: `(x, y)`, `(x, y, sample_weight)` or data like `x`, or a dict of
                such sets by name.
            validation_split: The fraction of rows, from the end, to validate on instead.
            validation_steps: The most batches of one validation. An iterator reads on from there
                the next time; other data starts again.
            validation_batch_size: Rows per validation step; by default `batch_size`.
            validation_freq: Validate every so many epochs, or after these ones, counted from 1.
            steps_per_epoch: Batches per epoch. The next epoch reads on from there.
            initial_epoch: The number of epochs that count as already done.
            drop_remainder: Whether to leave out the short last batch of arrays.
            callbacks: A list of `Callback` objects.
            verbose: 0 for silence, 2 for a line an epoch, 1 or "auto" for a bar too if it can show.
            checkpoint_dir: A folder or a bucket's address, to save to each epoch and resume from.
            checkpoint_every: Also save after every so many batches.
            max_steps: The `step` at which to end, in place of `epochs`. The data repeats.
            max_time: The seconds after which this call ends. With `checkpoint_dir` it saves first.
            validate_every: Validate after every so many batches and at the end, not by epochs.
            log_every: Log the metrics of every so many batches; by default `validate_every`.
        """
        data = FitArguments(
            *(x, y, sample_weight, class_weight, batch_size, shuffle, drop_remainder),
            *(validation_data, validation_split, validation_batch_size),
        )
        schedule = Schedule(
            *(epochs, initial_epoch, steps_per_epoch, validation_steps, validation_freq),
            *(checkpoint_dir, checkpoint_every),
            max_steps=max_steps,
            max_time=max_time,
            validate_every=validate_every,
            log_every=log_every,
        )
        fit = Fit(self._engine, self, data, schedule, callbacks, verbose)
        earlier = self._history
        try:
            fit.run()
        finally:
            self._history = Finished(fit.history) if fit.has_begun else earlier
        return fit.history

    @entry_point
    def evaluate(
        self,
        x: Any,
        y: Any = None,
        *,
        batch_size: int | None = None,
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        verbose: str | int = "auto",
        return_dict: bool | None = None,
    ) -> Any:
        """Return the loss and metrics of all the rows, in inference mode.

        Args:
            x: Inputs or a stream, as for `fit`.
            y: Labels, or their key.
            batch_size: Rows per step, 32 by default. The results do not depend on it.
            sample_weight: Weights per row or per element.
            steps: The most batches to read.
            callbacks: A list of `Callback` objects.
            verbose: As for `fit`.
            return_dict: False for a list of the values in place of a dict, or for the only one.
                By default, those of a compiled Keras model can be read both ways.
        """
        call = Inference(self._engine, self, batch_size, steps, callbacks, verbose)
        return as_asked(self._engine, call.evaluate(x, y, sample_weight), return_dict)

    @entry_point
    def predict(
        self,
        x: Any,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        callbacks: Any = None,
        verbose: str | int = "auto",
        method: str | None = None,
        seed: int | None = None,
    ) -> Preds:
        """Return the module's outputs as NumPy arrays, in inference mode.

        Each output is joined along the axis that follows the batch. One without such an axis has
        an entry for each batch, or comes once if it does not depend on the inputs.

        Args:
            x: Inputs or a stream, as for `fit`. A stream's labels are ignored.
            batch_size: Rows per step, 32 by default.
            steps: The most batches to read.
            callbacks: A list of `Callback` objects.
            verbose: As for `fit`, but "auto" shows a bar only if predicting takes a while.
            method: Another method of the module to call, with `x` as its input.
            seed: A number that gives other noise, for sampling or Monte Carlo dropout.
        """
        engine, method = self._engine, None if method is None else method_name(method)
        plain = steps is None and seed is None and not callbacks and verbose in ("auto", 0)
        if plain and inference.is_one_batch(engine, x, batch_size):
            return inference.predict(engine, x, method, need_rows=True)
        call = Inference(engine, self, batch_size, steps, callbacks, verbose, method)
        return call.predict(x, seed)

    @entry_point
    def predict_batches(
        self, data: Any, *, batch_size: int | None = None, method: str | None = None
    ) -> Iterator[tuple[Any, Preds]]:
        """Yield `(batch, outputs)` for each batch, and keep none. All have the present weights.

        Args:
            data: Inputs or a stream, as for `predict`. Each `batch` has every key or column that
                came in. The module is not given text, nor other ids beside the inputs that it has.
            batch_size: Rows per step, 32 by default.
            method: Another method of the module to call.
        """
        method = None if method is None else method_name(method)
        pairs = Inference(self._engine, self, batch_size, method=method).predict_batches(data)

        @entry_point
        def predict(self: BaseModel) -> tuple[Any, Preds] | None:
            return next(pairs, None)

        return iter(functools.partial(predict, self), None)
