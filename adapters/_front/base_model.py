"""`fit`, `evaluate` and `predict`: their arguments and documentation."""

from collections.abc import Container, Mapping
from typing import Any, Literal

from adapters._core.trees import Preds
from adapters._front.entry import entry_point
from adapters._front.scores import as_asked
from adapters._loops import on_batch
from adapters._loops.fit import Fit
from adapters._loops.fit_data import FitData
from adapters._loops.inference import Inference
from adapters._loops.schedule import Schedule
from adapters._runtime.engine import Engine
from adapters._storage.files import PathLike as Path
from adapters._wrappers.call_options import method_name
from adapters.callbacks._history import Finished, History


class BaseModel:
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
        """Train, and return the figures of each epoch and of each log.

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
            checkpoint_dir: A folder to save to after each epoch, and to resume from.
            checkpoint_every: Also save after every so many batches.
            max_steps: The `step` at which to end, in place of `epochs`. The data repeats.
            max_time: The seconds after which this call ends. With `checkpoint_dir` it saves first.
            validate_every: Validate after every so many batches and at the end, not by epochs.
            log_every: Log the figures of every so many batches; by default `validate_every`.
        """
        data = FitData(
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
        try:
            fit.run()
        finally:
            if self._history is fit.history:  # A refused call leaves the earlier one.
                self._history = Finished(fit.history)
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
            batch_size: Rows per step, 32 by default. The figures do not depend on it.
            sample_weight: Weights per row or per element.
            steps: The most batches to read.
            callbacks: A list of `Callback` objects.
            verbose: As for `fit`.
            return_dict: False for a list of the figures in place of a dict, or for the only one.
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
        engine = self._engine if method is None else self._engine.for_method(method_name(method))
        plain = steps is None and seed is None and not callbacks and verbose in ("auto", 0)
        if plain and on_batch.is_one_batch(engine, x, batch_size):
            return on_batch.predict(engine, x, need_rows=True)
        return Inference(engine, self, batch_size, steps, callbacks, verbose).predict(x, seed)
