"""`Model`: the front that users see. It holds the arguments and their documentation."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from adapters._core.batch import Batch
from adapters._core.errors import listing
from adapters._core.peers import everyone
from adapters._core.refusals import Allow
from adapters._core.trees import Params, Preds, States
from adapters._front import reports
from adapters._front.assembly import assemble
from adapters._front.attributes import FIXED, Attributes
from adapters._front.base_model import BaseModel
from adapters._front.copying import Copying
from adapters._front.entry import entry_point
from adapters._front.scores import as_asked
from adapters._loops import on_batch
from adapters._reports.inspection import Inspection
from adapters._runtime.weights import to_module
from adapters._saves import best_files, keras_files, suffixes, whole_state
from adapters._saves.export import export
from adapters._saves.load_weights import load_weights
from adapters._saves.without_data import built_aside
from adapters._step.ema import Decay
from adapters._step.freeze import FreezeSpec
from adapters._step.trainer import Trainer
from adapters._storage.files import PathLike as Path
from adapters._storage.importing import LoadReport, Rename, Weights


class Model(BaseModel, Attributes, Copying):
    """Keras-like training for a module from any JAX framework. The module itself never changes.

    A compiled Keras model is the exception: it trains in place, as in Keras, and what the `Model`
    lacks is read from it. It brings its loss, metrics and optimizer, for those that you leave out.

    Args:
        module: A Flax, Haiku, Equinox, Treex or Keras model, an `adapters.Module`, a callable
            pytree, or a bound method or `functools.partial` of one. Or a function, an
            `(init, apply)` pair or an `Adapter`. A `Model` alone gives a second handle on it.
        loss: A name, a function or a `Loss`, or a list or dict of them.
        metrics: A name, a function or a `Metric`, or a list or dict of them.
        optimizer: An Optax or Keras optimizer, a name such as "adam", or a dict of them by path
            pattern; the first match wins.
        seed: Decides the starting weights, the shuffle and all other randomness. By default 0, or
            for a compiled Keras model that of `keras.utils.set_random_seed`.
        params: Weights to start from; those of a function `f(params, x)`.
        states: States to start from.
        freeze: Globs, or a predicate on paths, for weights that do not train.
        ema: The decay of a moving average of the params, or a function of the step.
        accumulate_steps: How many batches make one update.
        precision: "bfloat16" or "float16" to run products in 16 bits; weights stay as they are.
        remat: True or a `jax.checkpoint_policies` policy, to recompute activations.
        on_nonfinite: "raise" or "skip": what follows a step that is not finite.
        sharding: "data", "fsdp", a mesh, or `(mesh, {path pattern: PartitionSpec})`. By default
            the mesh of `jax.set_mesh`. The module's annotations apply where no rule does.
        steps_per_execution: "auto", or the most steps in one compiled call.
        run_eagerly: Whether to run without compiling, for debugging.
        trainer: `Trainer`, or a subclass with steps of its own.
        method: The name of the module's method that is the forward pass.
        inject: For each argument or flag of the module's own, the name on offer that fills it,
            as in `{"noisy": "training", "z": "rng"}`.
        inference: Globs of layers that stay in inference mode while the rest trains.
        preprocess: A function that turns each `batch` into the `Batch` that the module gets, on
            the device. It may also ask for `rng`, `training` and `step`.
        allow: The name of a refusal to lift, or several. Its message gives the name.

    Attributes:
        stop_training: A callback sets this to end `fit`.
        stop_evaluating: A batch hook sets this to end `evaluate`, or one validation.
        stop_predicting: A batch hook sets this to end `predict`.
    """

    @entry_point
    def __init__(
        self,
        module: Any,
        loss: Any = None,
        metrics: Any = None,
        optimizer: Any = None,
        *,
        seed: int | None = None,
        params: Params = None,
        states: States = None,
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
        method: str | None = None,
        inject: Mapping[str, str] | None = None,
        inference: str | Iterable[str] | None = None,
        preprocess: Callable[..., Batch] | None = None,
        allow: Allow = (),
    ) -> None:
        given = dict(locals())
        if isinstance(module, Model):
            return self._share(module, given, Model.__init__)
        self._engine = assemble(given)
        self.stop_training = self.stop_evaluating = self.stop_predicting = False
        # Only a subclass needs the values, and the module may be large.
        self._fixed = {name: ... if type(self) is Model else given[name] for name in FIXED}

    @entry_point
    def compile(
        self,
        optimizer: Any = ...,
        loss: Any = ...,
        metrics: Any = ...,
        loss_weights: Any = ...,
        **others: Any,
    ) -> None:
        """Change how the model trains. What is left out stays, and so do the weights and `step`.

        Args:
            optimizer: As for `Model`. It starts afresh, with its schedule.
            loss: As for `Model`.
            metrics: As for `Model`.
            loss_weights: Factors for the terms of the loss: a dict by name or output, or a list.
            **others: For a compiled Keras model, the other arguments of its `compile`.
        """
        given = {"optimizer": optimizer, "loss": loss, "metrics": metrics}
        given |= {"loss_weights": loss_weights}
        given = {name: new for name, new in given.items() if new is not ...}
        if self._engine.link:
            return self._engine.link.compile(self._engine, given, others)
        if others:
            raise TypeError(f"compile takes {listing(others)} only for a compiled Keras model.")
        self._engine.recompile(**given)

    @entry_point
    def init(self, x: Any, y: Any = None) -> None:
        """Build the weights now, from the first rows. A model that has weights keeps them.

        Args:
            x: Inputs, as for `fit`.
            y: Labels, if any.
        """
        self._engine.init(x, y)

    @entry_point
    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        *,
        return_dict: bool | None = None,
    ) -> Any:
        """Take one training step, and return the logs of these rows.

        Args:
            x: Inputs.
            y: Labels.
            sample_weight: Weights per row or per element.
            class_weight: Weights by class number.
            return_dict: As for `evaluate`.
        """
        logs = on_batch.score(self._engine, "train", Batch(x, y, sample_weight), class_weight)
        return as_asked(self._engine, logs, return_dict)

    @entry_point
    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, *, return_dict: bool | None = None
    ) -> Any:
        """Return the loss and metrics of these rows, from one step.

        Args:
            x: Inputs.
            y: Labels.
            sample_weight: Weights per row or per element.
            return_dict: As for `evaluate`.
        """
        logs = on_batch.score(self._engine, "test", Batch(x, y, sample_weight))
        return as_asked(self._engine, logs, return_dict)

    @entry_point
    def predict_on_batch(self, x: Any) -> Preds:
        """Return the outputs for these rows, from one step.

        Args:
            x: Inputs.
        """
        return on_batch.predict(self._engine, x)

    @entry_point
    def summary(self, x: Any = None, *, y: Any = None) -> str:
        """Print and return a table of the weights and layer outputs. Changes and runs nothing.

        Args:
            x: Inputs, as arrays or `jax.ShapeDtypeStruct`s. A model with weights needs none.
            y: Labels, for a module that asks for them.
        """
        return reports.print_summary(self._engine, x, y)

    @entry_point
    def inspect(self, x: Any, y: Any = None) -> Inspection:
        """Print and return a report on the training step's memory. Allocates and runs nothing.

        Args:
            x: The inputs of one batch, as arrays or `jax.ShapeDtypeStruct`s.
            y: Its labels.
        """
        return reports.print_inspection(self._engine, x, y)

    @entry_point
    def to_module(self, *, dtype: Any = None) -> Any:
        """Return the framework's own object, with the weights that `predict` uses.

        Args:
            dtype: The dtype of the matrices that LoRA's factors are merged into. By default each
                keeps its own, and it is an error if that rounds away over a tenth of the change.
        """
        return to_module(self._engine, dtype)

    @entry_point
    def save(self, path: Path, *, trainable_only: bool = False) -> None:
        """Save the weights, optimizer state, step and randomness. An older file survives a crash.

        Args:
            path: The safetensors file to write; a folder if the state is split across devices.
                A name that ends in .keras or .h5 gives Keras's own file, for a Keras model.
                Another format's suffix is refused, and so is a file of another kind at this path.
            trainable_only: Whether to keep only checksums of the frozen weights. The file then
                loads into a model that already has them, and into no other.
        """
        self._save(path, trainable_only=trainable_only)

    @entry_point
    def load(self, path: Path) -> None:
        """Fill this model from what `save` wrote. Needs no data; on an error, changes nothing.

        Args:
            path: A save of a model that was built the same way. For inference, the optimizer may
                be left out.
        """
        if keras_files.is_readable(self._engine, path):
            self.load_weights(path)
        else:
            whole_state.load(self._engine, path)
            self._best_files.loaded(path, is_whole=True)

    @entry_point
    def load_weights(
        self, path: Weights, *, strict: bool = True, rename: Rename = None
    ) -> LoadReport:
        """Take params and states by path, and return the paths `loaded`, `missing` and `unused`.

        Args:
            path: A safetensors file, index or folder; an .npz, Flax msgpack or Orbax checkpoint;
                anything that `save` wrote; a dict of arrays; or, for a Keras model, Keras's files.
            strict: Whether a missing or unused name is an error.
            rename: A dict from the file's names to paths, or a function of `name` that returns a
                path. A function of `(name, array)` may also return `(path, array)`, or a dict of
                several arrays by path. None drops the entry.
        """
        read = keras_files.load if keras_files.is_readable(self._engine, path) else load_weights
        report = read(self._engine, path, strict, rename)
        self._best_files.loaded(path, is_whole=not report.missing)
        return report

    @entry_point
    def export(self, path: Path) -> None:
        """Write the prediction function and its weights, for `jax.export.deserialize`.

        Args:
            path: The file to write. The function in it takes any number of rows. Another
                format's suffix is refused, and so is a file of another kind at this path.
        """
        export(built_aside(self._engine), path)

    def _higher_is_better(self, key: str) -> bool | None:
        known = self._engine.directions
        return known.get(key, known.get(key.removeprefix("val_")))

    @entry_point
    def _params_are_finite(self) -> bool:
        return self._engine.state.params_are_finite()

    @entry_point
    def _save(self, path: Path, weights_only: bool = False, trainable_only: bool = False) -> None:
        if keras_files.is_writable(self._engine, path) and not trainable_only:
            return keras_files.save(self._engine, path)
        engine, noted = built_aside(self._engine), self._best_files.meta
        whole_state.save(engine, path, weights_only, trainable_only, noted)

    def _require_writable(self, path: Path) -> None:
        if keras_files.is_writable(self._engine, path):
            everyone().on_first(lambda: suffixes.check_keras(path, keras_files.suffix_of(path)))
        else:
            everyone().on_first(lambda: suffixes.check_save(path))

    @property
    def _best_files(self) -> best_files.BestFiles:
        return best_files.of(self._engine)
