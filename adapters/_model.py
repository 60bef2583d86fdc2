"""`Model`: the front that users see. It holds the arguments and their documentation."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import jax
from jax.dtypes import canonicalize_dtype

from adapters._attributes import FIXED, Attributes, lasting, mesh_aside
from adapters._base_model import BaseModel
from adapters._copying import Copying
from adapters._core.batch import Batch
from adapters._core.contract import declared_by
from adapters._core.errors import check_choice, check_count
from adapters._core.peers import is_first_process
from adapters._core.trees import Params, Preds, States, shapes_of
from adapters._loops import on_batch
from adapters._reports import inspection, summary
from adapters._runtime.engine import Engine
from adapters._runtime.explicit_axes import adapter_for
from adapters._runtime.placement import OnMesh, by_default
from adapters._runtime.starting_weights import StartingWeights
from adapters._runtime.traced import Settings
from adapters._runtime.under_mesh import under
from adapters._runtime.weights import to_module
from adapters._saves import whole_state
from adapters._saves.export import export
from adapters._saves.load_weights import load_weights
from adapters._saves.without_data import built_aside, known_batch
from adapters._step.custom import make_steps
from adapters._step.ema import Decay
from adapters._step.freeze import FreezeSpec
from adapters._step.objective import Objective
from adapters._step.preprocess import Preprocess
from adapters._step.trainer import Trainer
from adapters._storage.files import PathLike as Path
from adapters._storage.importing import LoadReport, Rename, Weights
from adapters._wrappers.call_options import adapt_with_options

T = TypeVar("T")


class Model(BaseModel, Attributes, Copying):
    """Keras-like training for a module from any JAX framework. The module itself never changes.

    A compiled Keras model brings its loss, metrics and optimizer, for those that you leave out.

    Args:
        module: A Flax, Haiku, Equinox, Treex or Keras model, an `adapters.Module`, a callable
            pytree, or a bound method or `functools.partial` of one. Or a function, an
            `(init, apply)` pair or an `Adapter`. A `Model` alone gives a second handle on it.
        loss: A name, a function or a `Loss`, or a list or dict of them.
        metrics: A name, a function or a `Metric`, or a list or dict of them.
        optimizer: An Optax or Keras optimizer, a name such as "adam", or a dict of them by path
            pattern; the first match wins.
        seed: Decides the starting weights, the shuffle and all other randomness.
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

    Attributes:
        stop_training: A callback sets this to end `fit`.
        stop_evaluating: A batch hook sets this to end `evaluate`, or one validation.
        stop_predicting: A batch hook sets this to end `predict`.
    """

    @mesh_aside
    def __init__(
        self,
        module: Any,
        loss: Any = None,
        metrics: Any = None,
        optimizer: Any = None,
        *,
        seed: int = 0,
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
    ) -> None:
        given = dict(locals())
        if isinstance(module, Model):
            return self._share(module, given, Model.__init__)
        fixed = {name: value for name, value in given.items() if name in FIXED}
        if isinstance(steps_per_execution, str):
            check_choice("steps_per_execution", steps_per_execution, ["auto"])
        else:
            steps_per_execution = check_count("steps_per_execution", steps_per_execution)
        if not callable(trainer):
            raise TypeError(f"trainer must be a Trainer class, not an instance. Got {trainer!r}.")
        options = {"accumulate_steps": accumulate_steps, "precision": precision, "remat": remat}
        options |= {"loss": loss, "metrics": metrics, "optimizer": optimizer, "ema": ema}
        options |= {"on_nonfinite": on_nonfinite, "freeze": lasting(freeze), "use_ema": True}
        options |= {
            "loss_weights": None,
            "preprocess": None if preprocess is None else Preprocess(preprocess),
        }
        uses = {
            "optimized": optimizer is not None,
            "for_losses": Objective(loss, metrics).calls_module,
        }
        adapter = adapt_with_options(module, method, inject, inference, **uses)
        start = StartingWeights(adapter).given(params, states)
        placement = by_default(start.adapter) if sharding is None else OnMesh(sharding)
        settings = Settings(placement, steps_per_execution, bool(run_eagerly))
        if (seed := check_count("seed", seed, 0)) >= 2**63:
            raise ValueError(f"seed must be less than 2**63, got {seed}. Pass seed % 2**63.")
        options = declared_by(adapter).filled(options)
        self._engine = Engine(partial(make_steps, trainer), start, settings, seed, **options)
        self.stop_training = self.stop_evaluating = self.stop_predicting = False
        # Only a subclass needs the values, and the module may be large.
        self._fixed = dict.fromkeys(FIXED, ...) if type(self) is Model else fixed

    @mesh_aside
    def compile(
        self,
        optimizer: Any = ...,
        loss: Any = ...,
        metrics: Any = ...,
        loss_weights: Any = ...,
    ) -> None:
        """Change how the model trains. What is left out stays, and so do the weights and `step`.

        Keras layers whose `trainable` has changed follow it from now on.

        Args:
            optimizer: As for `Model`. It starts afresh, with its schedule.
            loss: As for `Model`.
            metrics: As for `Model`.
            loss_weights: Factors for the terms of the loss: a dict by name or output, or a list.
        """
        given = {"optimizer": optimizer, "loss": loss, "metrics": metrics}
        given |= {"loss_weights": loss_weights}
        self._engine.recompile(**{name: new for name, new in given.items() if new is not ...})

    @mesh_aside
    def init(self, x: Any, y: Any = None) -> None:
        """Build the weights now, from the first rows. A model that has weights keeps them.

        Args:
            x: Inputs, as for `fit`.
            y: Labels, if any.
        """
        self._engine.init(x, y)

    @mesh_aside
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
        return on_batch.score(self._engine, "train", Batch(x, y, sample_weight), class_weight)

    @mesh_aside
    def test_on_batch(self, x: Any, y: Any = None, sample_weight: Any = None) -> dict[str, Any]:
        """Return the loss and metrics of these rows, from one step.

        Args:
            x: Inputs.
            y: Labels.
            sample_weight: Weights per row or per element.
        """
        return on_batch.score(self._engine, "test", Batch(x, y, sample_weight))

    @mesh_aside
    def predict_on_batch(self, x: Any) -> Preds:
        """Return the outputs for these rows, from one step.

        Args:
            x: Inputs.
        """
        return on_batch.predict(self._engine, x)

    @mesh_aside
    def summary(self, x: Any = None, *, y: Any = None) -> str:
        """Print and return a table of the weights and layer outputs. Changes and runs nothing.

        Args:
            x: Inputs, as arrays or `jax.ShapeDtypeStruct`s. A model with weights needs none.
            y: Labels, for a module that asks for them.
        """
        engine = built_aside(self._engine, optimizer=None) if x is None else self._engine
        batch = self._shapes(x, y) if x is not None or y is not None else known_batch(engine)
        state = engine.abstract_state(batch)
        if (preprocess := engine.options["preprocess"]) and (
            batch.x is not None or not engine.built
        ):
            batch = jax.eval_shape(partial(under, engine.placement, preprocess.sample), batch)
        trainable = engine.recipe.freeze.trainable(state.params)
        of = adapter_for(engine.placement, engine.start.adapter), state.params, state.states
        return _printed(under(engine.placement, summary.summary, *of, batch, trainable))

    @mesh_aside
    def inspect(self, x: Any, y: Any = None) -> inspection.Inspection:
        """Print and return a report on the training step's memory. Allocates and runs nothing.

        Args:
            x: The inputs of one batch, as arrays or `jax.ShapeDtypeStruct`s.
            y: Its labels.
        """
        program = self._engine.abstract_program(self._shapes(x, y))
        traced = program.traced
        return _printed(inspection.inspect(traced.jaxpr, program.lowered(), str(traced.plan)))

    @mesh_aside
    def to_module(self) -> Any:
        """Return the framework's own object, with the weights that `predict` uses."""
        return to_module(self._engine)

    @mesh_aside
    def save(self, path: Path, *, trainable_only: bool = False) -> None:
        """Save the weights, optimizer state, step and randomness. An older file survives a crash.

        Args:
            path: The safetensors file to write; a folder if the state is split across devices.
            trainable_only: Whether to keep only checksums of the frozen weights. The file then
                loads into a model that already has them, and into no other.
        """
        whole_state.save(built_aside(self._engine), path, trainable_only=trainable_only)

    @mesh_aside
    def load(self, path: Path) -> None:
        """Fill this model from what `save` wrote. Needs no data; on an error, changes nothing.

        Args:
            path: A save of a model that was built the same way. For inference, the optimizer may
                be left out.
        """
        whole_state.load(self._engine, path)

    @mesh_aside
    def load_weights(
        self, path: Weights, *, strict: bool = True, rename: Rename = None
    ) -> LoadReport:
        """Take params and states by path, and return the paths `loaded`, `missing` and `unused`.

        Args:
            path: A safetensors file, index or folder; an .npz, Flax msgpack or Orbax checkpoint;
                anything that `save` wrote; or a dict of arrays.
            strict: Whether a missing or unused name is an error.
            rename: A dict from the file's names to paths, or a function of `name` that returns a
                path. A function of `(name, array)` may also return `(path, array)`, or a dict of
                several arrays by path. None drops the entry.
        """
        return load_weights(self._engine, path, strict, rename)

    @mesh_aside
    def export(self, path: Path) -> None:
        """Write the prediction function and its weights, for `jax.export.deserialize`.

        Args:
            path: The file to write. The function in it takes any number of rows.
        """
        export(built_aside(self._engine), path)

    def _higher_is_better(self, key: str) -> bool | None:
        known = self._engine.directions
        return known.get(key, known.get(key.removeprefix("val_")))

    @mesh_aside
    def _params_are_finite(self) -> bool:
        return self._engine.state.params_are_finite()

    @mesh_aside
    def _save_weights(self, path: Path) -> None:
        whole_state.save(self._engine, path, weights_only=True)

    def _shapes(self, x: Any, y: Any) -> Batch:
        """The shapes of a batch, parts of which may be given as shapes already."""
        shapes = shapes_of(on_batch.read(self._engine, Batch(x, y))[0])
        return jax.tree.map(lambda s: s.update(dtype=canonicalize_dtype(s.dtype)), shapes)


def _printed(report: T) -> T:
    if is_first_process():
        print(report)
    return report
