"""`Model`: the front that users see. It holds one `TrainState`, and delegates."""

import functools
import os
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import jax

from adapters import _storage
from adapters._core.batch import Batch
from adapters._core.errors import check_choice, check_count
from adapters._core.registry import adapt
from adapters._core.trees import conform, shapes_of
from adapters._data import opening as choose
from adapters._data.convert import Layout, convert
from adapters._loops import checkpointing as resume
from adapters._loops import inference
from adapters._loops.fit import Fit, Schedule
from adapters._reports import inspection, summary
from adapters._runtime.engine import Engine
from adapters._runtime.placement import Placement
from adapters._runtime.programs import TrainStep
from adapters._runtime.traced import Settings, TestStep
from adapters._saves import load_weights as weights
from adapters._saves import whole_state as saving
from adapters._step.ema import Decay
from adapters._step.freeze import FreezeSpec
from adapters._step.trainer import Trainer
from adapters.callbacks import History
from adapters.callbacks._list import as_list

Path = str | os.PathLike[str]


class Model:
    """Keras-like training for a module from any JAX framework. The module itself never changes.

    Args:
        module: A Flax, Haiku, Equinox, Treex or Keras model, an `adapters.Module`, a function, an
            `(init, apply)` pair, or an `Adapter`.
        loss: A name, a function or a `Loss`, or a list or dict of them.
        metrics: A name, a function or a `Metric`, or a list or dict of them.
        optimizer: An Optax optimizer, or a dict of them by path pattern; the first match wins.
        seed: Decides the starting weights, the shuffle and all other randomness.
        params: Weights to start from; those of a function `f(params, x)`.
        states: States to start from.
        freeze: Globs, or a predicate on paths, for weights that do not train.
        ema: The decay of a moving average of the params, or a function of the step.
        accumulate_steps: How many batches make one update.
        precision: "bfloat16" or "float16" to compute in 16 bits; weights stay as they are.
        remat: True or a `jax.checkpoint_policies` policy, to recompute activations.
        on_nonfinite: "raise" or "skip": what follows a step that is not finite.
        sharding: "data", "fsdp", a mesh, or `(mesh, {path pattern: PartitionSpec})`.
        steps_per_execution: "auto", or the most steps in one compiled call.
        run_eagerly: Whether to run without compiling, for debugging.
        trainer: `Trainer`, or a subclass with steps of its own.

    Attributes:
        stop_training: A callback sets this to end `fit`.
        history: The `History` of the latest `fit`, even one that was cut short.
    """

    def __init__(
        self,
        module: Any,
        loss: Any = None,
        metrics: Any = None,
        optimizer: Any = None,
        *,
        seed: int = 0,
        params: Any = None,
        states: Any = None,
        freeze: FreezeSpec = None,
        ema: Decay = None,
        accumulate_steps: int = 1,
        precision: str | None = None,
        remat: Any = False,
        on_nonfinite: str = "raise",
        sharding: Any = None,
        steps_per_execution: int | str = "auto",
        run_eagerly: bool = False,
        trainer: Callable[..., Trainer] = Trainer,
    ) -> None:
        if isinstance(steps_per_execution, str):
            check_choice("steps_per_execution", steps_per_execution, ["auto"])
        else:
            steps_per_execution = check_count("steps_per_execution", steps_per_execution)
        if not callable(trainer):
            raise TypeError(f"trainer must be a Trainer class, not an instance. Got {trainer!r}.")
        self._adapter = adapt(module)
        self._given = {"params": params, "states": states}
        if params is not None or states is not None:
            self._adapter = self._adapter._starting_from(params, states)
        self._options: dict[str, Any] = {"freeze": _lasting(freeze), "use_ema": True}
        self._make_trainer = functools.partial(
            trainer,
            loss=loss,
            metrics=metrics,
            optimizer=optimizer,
            ema=ema,
            accumulate_steps=accumulate_steps,
            precision=precision,
            remat=remat,
            on_nonfinite=on_nonfinite,
        )
        placement = None if sharding is None else Placement(sharding)
        self._engine = Engine(
            self._make_trainer(self._adapter, **self._options),
            Settings(placement, steps_per_execution, bool(run_eagerly)),
            check_count("seed", seed, 0),
            list(optimizer) if isinstance(optimizer, Mapping) else [],
        )
        self.stop_training = False
        self.history: History | None = None

    def init(self, x: Any, y: Any = None) -> None:
        """Build the weights now, from the first rows. A model that has weights keeps them.

        Args:
            x: Inputs, as for `fit`.
            y: Labels, if any.
        """
        layout = self._engine.layout()
        data = choose.read(x, y, None, layout)
        source = choose.open_source(data, layout, None, may_reside=False)
        if source.one_shot:
            raise ValueError(
                "init would use up the iterator's first batch. Pass one batch of arrays, or leave "
                "init out: fit, evaluate and predict build the model and lose no batch."
            )
        self._engine.build(source.first())
        self._engine.columns = layout.columns

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        batch_size: int | None = None,
        epochs: int = 1,
        shuffle: bool = True,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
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
    ) -> History:
        """Train, and return the figures of each epoch.

        Args:
            x: Arrays, a pytree of them or a data frame. Or a stream: an iterable of batches
                `(x, y)` or `(x, y, sample_weight)`, or a function that returns one.
            y: Labels, unless `x` is a stream.
            batch_size: Rows per step, 32 by default. A stream sets its own.
            epochs: The number of the last epoch.
            shuffle: Whether to reorder the rows of arrays for each epoch.
            sample_weight: Weights per row or per element, for every loss and metric.
            class_weight: Weights by class number, multiplied into those of the training rows.
            validation_data: `(x, y)`, `(x, y, sample_weight)` or a stream.
            validation_split: The fraction of rows, from the end, to validate on instead.
            validation_steps: The most batches of one validation.
            validation_batch_size: Rows per validation step; by default `batch_size`.
            validation_freq: Validate every so many epochs, or after these ones, counted from 1.
            steps_per_epoch: Batches per epoch. The next epoch reads on from there.
            initial_epoch: The number of epochs that count as already done.
            drop_remainder: Whether to leave out the short last batch of arrays.
            callbacks: A list of `Callback` objects.
            verbose: 0 for silence, 2 for a line an epoch, 1 or "auto" for a bar too if it can show.
            checkpoint_dir: A folder to save to after each epoch, and to resume from.
            checkpoint_every: Also save after every so many batches.
        """
        engine, layout = self._engine, self._engine.layout()
        if jax.process_count() > 1 and not engine.several_processes:
            raise ValueError(
                f"This run has {jax.process_count()} processes, and each would train a model of "
                "its own. Pass Model(..., sharding='data')."
            )
        schedule = Schedule(
            epochs,
            initial_epoch,
            steps_per_epoch,
            validation_steps,
            validation_freq,
            checkpoint_dir,
            checkpoint_every,
        )
        layout.columns |= resume.saved_columns(checkpoint_dir)
        data, held_out = choose.read(x, y, sample_weight, layout), None
        if validation_data is not None:
            held_out = choose.read_validation(validation_data, layout)
        elif validation_split:
            data, held_out = choose.split(data, validation_split)

        train = inference.open_source(
            engine,
            data,
            layout,
            batch_size,
            drop_remainder=drop_remainder,
            class_weight=inference.class_weights(engine, class_weight),
            shuffle_seed=engine.shuffle_seed if shuffle else None,
        )
        train.repeats, train.tracks_state = True, checkpoint_dir is not None
        validation = None
        if held_out is not None:
            size = batch_size if validation_batch_size is None else validation_batch_size
            validation = inference.open_source(engine, held_out, layout, size)
            validation.repeats = validation.one_shot  # So that running out is an error.
        schedule.check(train, validation)

        history = History()
        run = Fit(
            engine, self, schedule, train, validation, [*as_list(callbacks), history], verbose
        )
        step = engine.prepare(TrainStep, train, layout)
        if validation is not None:
            engine.prepare(TestStep, validation, layout)
        self.history = history
        run.run(step)
        return history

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
    ) -> dict[str, Any]:
        """Return the loss and metrics of all the rows, in inference mode.

        Args:
            x: Inputs or a stream, as for `fit`.
            y: Labels, unless `x` is a stream.
            batch_size: Rows per step, 32 by default. The figures do not depend on it.
            sample_weight: Weights per row or per element.
            steps: The most batches to read.
            callbacks: A list of `Callback` objects.
            verbose: As for `fit`.
        """
        layout = self._engine.layout()
        data = choose.read(x, y, sample_weight, layout)
        return inference.evaluate(
            self._engine, self, data, layout, batch_size, steps, verbose, callbacks
        )

    def predict(
        self,
        x: Any,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        callbacks: Any = None,
        verbose: str | int = "auto",
    ) -> Any:
        """Return the module's outputs as NumPy arrays, in inference mode.

        Args:
            x: Inputs or a stream, as for `fit`. A stream's labels are ignored.
            batch_size: Rows per step, 32 by default.
            steps: The most batches to read.
            callbacks: A list of `Callback` objects.
            verbose: As for `fit`, but "auto" shows a bar only if predicting takes a while.
        """
        engine = self._engine
        plain = steps is None and not callbacks and verbose in ("auto", 0)
        if plain and inference.is_one_batch(engine, x, batch_size):
            outputs = self.predict_on_batch(x)
            if (x.shape, x.dtype) in engine.direct:  # Else it has no rows, as the loop will say.
                return outputs
        layout = engine.layout()
        data = choose.read(x, None, None, layout)
        return inference.predict(engine, self, data, layout, batch_size, steps, verbose, callbacks)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
    ) -> dict[str, Any]:
        """Take one training step, and return the logs of these rows.

        Args:
            x: Inputs.
            y: Labels.
            sample_weight: Weights per row or per element.
            class_weight: Weights by class number.
        """
        return inference.on_batch(
            self._engine, *self._batch(x, y, sample_weight), True, class_weight
        )

    def test_on_batch(self, x: Any, y: Any = None, sample_weight: Any = None) -> dict[str, Any]:
        """Return the loss and metrics of these rows, from one step.

        Args:
            x: Inputs.
            y: Labels.
            sample_weight: Weights per row or per element.
        """
        return inference.on_batch(self._engine, *self._batch(x, y, sample_weight), False)

    def predict_on_batch(self, x: Any) -> Any:
        """Return the outputs for these rows, from one step.

        Args:
            x: Inputs.
        """
        engine = self._engine
        if type(x) in engine.array_types and (x.shape, x.dtype) in engine.direct:
            return inference.predict_again(engine, x)
        if engine.several_processes:
            data, layout = self._batch(x, None, None)
            return inference.predict(engine, self, iter([data]), layout, None, None, 0, None)
        return inference.predict_on_batch(engine, *self._batch(x, None, None))

    def summary(self, x: Any) -> str:
        """Print and return a table of the weights and layer outputs. Changes and runs nothing.

        Args:
            x: Inputs, as arrays or `jax.ShapeDtypeStruct`s.
        """
        batch, trainer = self._shapes(x, None), self._engine.trainer
        state = self._engine.abstract_state(batch)
        trainable = trainer._freeze.trainable(state.params)
        table = summary.summary(self._adapter, state.params, state.states, batch.x, trainable)
        if jax.process_index() == 0:
            print(table)
        return table

    def inspect(self, x: Any, y: Any = None) -> inspection.Inspection:
        """Print and return a report on the training step's memory. Allocates and runs nothing.

        Args:
            x: The inputs of one batch, as arrays or `jax.ShapeDtypeStruct`s.
            y: Its labels.
        """
        step = self._engine.abstract_train_step(self._shapes(x, y))
        report = inspection.inspect(step.jaxpr, step.lowered(), str(step.plan))
        if jax.process_index() == 0:
            print(report)
        return report

    def to_module(self) -> Any:
        """Return the framework's own object, with the weights that `predict` uses."""
        if self._engine.built:
            return self._adapter.to_module(*weights.for_inference(self._engine))
        start = self._weights()
        return self._adapter.to_module(start["params"], start["states"])

    def save(self, path: Path) -> None:
        """Save the weights, optimizer state, step and randomness. An older file survives a crash.

        Args:
            path: The safetensors file to write; a folder if the state is split across devices.
        """
        self._save(path, weights_only=False)

    def load(self, path: Path) -> None:
        """Fill this model from what `save` wrote. Needs no data; on an error, changes nothing.

        Args:
            path: A save of a model that was built the same way. For inference, the optimizer may
                be left out.
        """
        saved = _storage.open_saved(path)
        saving.restore(self._engine, saved)
        self.use_ema = saved.meta["use_ema"]

    def load_weights(
        self, path: Path, *, strict: bool = True, rename: Any = None
    ) -> _storage.LoadReport:
        """Take params and states by path, and return the paths `loaded`, `missing` and `unused`.

        Args:
            path: A safetensors or .npz file, or anything that `save` wrote.
            strict: Whether a missing or unused name is an error.
            rename: A dict from the file's names to paths, or a function of `name` or of
                `(name, array)` that returns a path or `(path, array)`. None drops the entry.
        """
        engine, own = self._engine, weights.own_save(path)
        # The average, and the weights of some modules, exist only once the model is built.
        if own and (self._adapter.initial_weights() is None or engine.trainer._ema is not None):
            weights.build_like(engine, own)
        new, report = weights.read_file(engine, self._weights(), path, strict, rename)
        self._assign(**new)
        if own and not report.missing:
            engine.columns = own.meta["columns"]
        return report

    def export(self, path: Path) -> None:
        """Write the prediction function and its weights, for `jax.export.deserialize`.

        Args:
            path: The file to write. The function in it takes any number of rows.
        """
        weights.export(self._engine, path)

    @property
    def params(self) -> Any:
        """The weights that train, or None before there are any. Assigning restarts the average."""
        return self._read("params")

    @params.setter
    def params(self, value: Any) -> None:
        self._assign(params=value)

    @property
    def states(self) -> Any:
        """The module's other state, such as BatchNorm statistics. Assignable."""
        return self._read("states")

    @states.setter
    def states(self, value: Any) -> None:
        self._assign(states=value)

    @property
    def ema_params(self) -> Any:
        """The moving average of the params, or None without `ema=`. Assignable."""
        return self._read("ema_params")

    @ema_params.setter
    def ema_params(self, value: Any) -> None:
        weights.assign(self._engine, ema_params=value)

    @property
    def use_ema(self) -> bool:
        """Whether validation, `evaluate`, `predict`, `to_module` and `export` use the average."""
        return self._options["use_ema"]

    @use_ema.setter
    def use_ema(self, value: bool) -> None:
        if bool(value) != self.use_ema:
            self._configure(use_ema=bool(value))

    @property
    def freeze(self) -> FreezeSpec:
        """What is frozen. Assigning, between two fits, starts the optimizer afresh."""
        return self._options["freeze"]

    @freeze.setter
    def freeze(self, value: FreezeSpec) -> None:
        self._configure(freeze=_lasting(value))

    @property
    def step(self) -> int:
        """How many updates are done."""
        return self._engine.holder.number("step") if self._engine.built else 0

    @property
    def learning_rate(self) -> Any:
        """The rate under `optax.inject_hyperparams`, a dict of several, or None. Assignable."""
        rates = self._engine.learning_rates() if self._engine.built else {}
        if rates.keys() <= {"learning_rate"}:
            return rates.get("learning_rate")
        return {key.partition("/")[2]: rate for key, rate in rates.items()}

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self._engine.set_learning_rate(value)

    @property
    def run_eagerly(self) -> bool:
        """Whether steps run without compiling. Assignable."""
        return self._engine.settings.eager

    @run_eagerly.setter
    def run_eagerly(self, value: bool) -> None:
        engine = self._engine
        engine.configure(engine.trainer, engine.settings._replace(eager=bool(value)))

    def _higher_is_better(self, key: str) -> bool | None:
        known = self._engine.directions
        return known.get(key, known.get(key.removeprefix("val_")))

    def _params_are_finite(self) -> bool:
        return self._engine.params_are_finite()

    def _save_weights(self, path: Path) -> None:
        self._save(path, weights_only=True)

    def _save(self, path: Path, weights_only: bool) -> None:
        holder = self._engine.holder
        with holder.lock:
            _storage.save(path, *saving.snapshot(self._engine, holder.view(), weights_only))

    def _configure(self, **changes: Any) -> None:
        engine, options = self._engine, self._options | changes
        trainer = self._make_trainer(self._adapter, **options)
        if "freeze" in changes and engine.built:
            engine.flush()
            engine.adopt(engine.compute(trainer._restart, engine.holder.view()))
        engine.configure(trainer, engine.settings)
        self._options = options

    def _read(self, field: str) -> Any:
        if self._engine.built:
            return self._engine.holder.lend(field)
        start = self._adapter.initial_weights()
        return (self._given if start is None else dict(zip(self._given, start, strict=True))).get(
            field
        )

    def _weights(self) -> dict[str, Any]:
        if not self._engine.built and self._adapter.initial_weights() is None:
            self._engine.require_built()
        return {name: self._read(name) for name in ("params", "states", "ema_params")}

    def _assign(self, **fields: Any) -> None:
        if self._engine.built:
            return weights.assign(self._engine, **fields)
        for name, given in fields.items():
            if (known := self._read(name)) is not None:
                fields[name] = conform(name, given, known)
        self._adapter = self._adapter._starting_from(fields.get("params"), fields.get("states"))
        self._given |= {name: fields[name] for name in self._given if name in fields}
        self._configure()

    def _batch(self, x: Any, y: Any, sample_weight: Any) -> tuple[Batch, Layout]:
        layout = self._engine.layout()
        data = choose.read(x, y, sample_weight, layout)
        if not isinstance(data, Batch):
            raise TypeError(
                f"This call takes one batch of arrays, not a stream ({type(x).__name__})."
            )
        return data, layout

    def _shapes(self, x: Any, y: Any) -> Batch:
        """The shapes of a batch, parts of which may be given as shapes already."""
        shapes = shapes_of(convert(Batch(x, y), self._engine.layout()))
        return jax.tree.map(
            lambda s: s.update(dtype=jax.dtypes.canonicalize_dtype(s.dtype)), shapes
        )


def _lasting(freeze: FreezeSpec) -> FreezeSpec:
    """The patterns are read again whenever the model is reconfigured."""
    return list(freeze) if isinstance(freeze, Iterator) else freeze
