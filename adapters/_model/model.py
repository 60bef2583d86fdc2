"""`Model`: the front that users see. It holds the arguments and their documentation."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self

import jax

from adapters._core import devices
from adapters._core.batch import Batch
from adapters._core.devices import all_processes
from adapters._core.errors import Allow, listing
from adapters._core.paths import globs, require_shallow
from adapters._core.trees import Params, Preds, PyTree
from adapters._core.wrapper import with_calling
from adapters._jaxpr.memory import Inspection
from adapters._loops.inference import predict, score
from adapters._model import pickling, summary
from adapters._model.base import BaseModel, as_asked, entry_point, up_to_date
from adapters._pretrained import load_weights as pretrained
from adapters._pretrained.matching import LoadReport, Rename
from adapters._pretrained.readers import Weights
from adapters._runtime import weights
from adapters._runtime.config import ModelConfig, Use
from adapters._runtime.engine import Engine
from adapters._runtime.initialize import StartingWeights
from adapters._runtime.link import Link, may_link
from adapters._saving import best_files, file_kinds, model_state, stores
from adapters._saving.description import checked_metadata
from adapters._saving.export import export
from adapters._saving.model_state import built_copy
from adapters._saving.stores import PathLike as Path
from adapters._sharding.placement import OnMesh, by_default
from adapters._step.objective import Objective
from adapters._step.trainable import FreezeSpec
from adapters._wrappers.call_options import adapt_with_options

P = ParamSpec("P")

_ON_MODULE = (
    *("layers", "get_layer", "weights", "trainable_weights", "non_trainable_weights", "variables"),
    *("trainable_variables", "get_weights", "count_params", "inputs", "outputs", "input", "output"),
    *("input_shape", "output_shape", "get_config", "to_json", "save_weights"),
)
_HOW_TO_FREEZE = (
    "To freeze or unfreeze, set `trainable` on the Keras model or layer that you wrapped."
)

INSTEAD = {
    name: f"Write model.to_module().{name} for a Keras model with the trained weights."
    for name in _ON_MODULE
}
INSTEAD["layers"] += f" {_HOW_TO_FREEZE}"
INSTEAD["get_layer"] += f" {_HOW_TO_FREEZE}"
INSTEAD |= {
    "trainable": _HOW_TO_FREEZE,
    "set_weights": "Assign model.params, or compile the Keras model before it is wrapped.",
    "metrics_names": "They are the keys of what model.evaluate returns.",
}


def _with_arguments_of(
    config: Callable[P, Any],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Give an `__init__` the signature of a class, for `help` and for type checkers."""

    def decorate(init: Any) -> Any:
        init.__signature__ = inspect.signature(vars(config)["__init__"])
        return init

    return decorate


def _option(name: str, doc: str) -> Any:
    read = up_to_date(lambda self: getattr(self._engine.config, name))
    return property(read, lambda self, new: self._engine.configure(**{name: new}), doc=doc)


def _weights(field: str, doc: str) -> Any:
    read = up_to_date(lambda self: weights.read(self._engine, field))
    return property(read, lambda self, new: weights.assign(self._engine, **{field: new}), doc=doc)


class Model(BaseModel):
    """Keras-like training for a module from any JAX framework. The module itself never changes.

    A compiled Keras model is the exception: it trains in place, as in Keras, and what the `Model`
    lacks is read from it. It brings its loss, metrics and optimizer, for those that you leave out.

    Args:
        module: A Flax, Haiku, Equinox, Treex, Keras or PyTorch model, an `adapters.Module`, a
            callable pytree, or a bound method or `functools.partial` of one. Or a function, an
            `(init, apply)` pair or an `Adapter`. A `Model` alone gives a second handle on it.
        loss: A name, a function or a `Loss`, or a list or dict of them. By default, a Transformers
            model's own.
        metrics: A name, a function or a `Metric`, or a list or dict of them.
        optimizer: An Optax or Keras optimizer, a name such as "adam", or a dict of them by path
            pattern; the first match wins. Or a function of `total_steps` that returns one: each
            `fit` calls it with the number of updates that it will make.
        seed: Decides the starting weights, the shuffle and all other randomness. By default 0, or
            for a compiled Keras model that of `keras.utils.set_random_seed`.
        params: Weights to start from; those of a function `f(params, x)`.
        states: States to start from.
        freeze: Globs, or a predicate on paths, for weights that do not train.
        ema: The decay of a moving average of the params, or a function of the step.
        accumulate_steps: How many batches make one update.
        clip_norm: The greatest length of an update's whole gradient. A longer one is scaled down.
        precision: "bfloat16" or "float16" to run matmuls in 16 bits; weights stay as they are.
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
        pad: The value with which to pad examples of different lengths, or a dict of them by key.
            Data with an `attention_mask` needs none. Padded labels are never scored.
        allow: The name of a refusal to lift, or several. Its message gives the name.

    Attributes:
        stop_training: A callback sets this to end `fit`.
        stop_evaluating: A batch hook sets this to end `evaluate`, or one validation.
        stop_predicting: A batch hook sets this to end `predict`.
    """

    @entry_point
    @_with_arguments_of(ModelConfig)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = ModelConfig(*args, **kwargs)
        if isinstance(given.module, Model):  # A Keras script may wrap its model twice.
            defaults = vars(ModelConfig(given.module))
            if changed := [name for name, own in vars(given).items() if own is not defaults[name]]:
                raise TypeError(
                    f"This is a Model already, so it takes no {listing(changed)}. Call "
                    "model.compile(...), or wrap model.to_module()."
                )
            vars(self).update(vars(given.module))
            return
        self._engine = _make_engine(given)
        self.stop_training = self.stop_evaluating = self.stop_predicting = False
        # Only a subclass needs the values, and the module may be large.
        fixed = given.having(Use.FIXED)
        self._fixed = dict.fromkeys(fixed, ...) if type(self) is Model else fixed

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
        logs = score(self._engine, "train", Batch(x, y, sample_weight), class_weight)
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
        logs = score(self._engine, "test", Batch(x, y, sample_weight))
        return as_asked(self._engine, logs, return_dict)

    @entry_point
    def predict_on_batch(self, x: Any, *, seed: int | None = None) -> Preds:
        """Return the outputs for these rows, from one step.

        Args:
            x: Inputs.
            seed: A number that gives other noise. A policy that samples needs a new one each time.
        """
        return predict(self._engine, x, seed=seed)

    @entry_point
    def summary(self, x: Any = None, *, y: Any = None) -> str:
        """Print and return a table of the weights and layer outputs. Changes and runs nothing.

        Args:
            x: Inputs, as arrays or `jax.ShapeDtypeStruct`s. A model with weights needs none.
            y: Labels, for a module that asks for them.
        """
        return summary.print_summary(self._engine, x, y)

    @entry_point
    def inspect(self, x: Any, y: Any = None) -> Inspection:
        """Print and return a report on the training step's memory. Allocates and runs nothing.

        Args:
            x: The inputs of one batch, as arrays or `jax.ShapeDtypeStruct`s. Examples of different
                lengths are tried on a copy of the model, to show how they would be padded.
            y: Its labels.
        """
        return summary.print_inspection(self._engine, x, y)

    @entry_point
    def to_module(self, *, dtype: Any = None) -> Any:
        """Return the framework's own object, with the weights that `predict` uses.

        Args:
            dtype: The dtype of the matrices that LoRA's factors are merged into. By default each
                keeps its own, and it is an error if that rounds away over a tenth of the change.
        """
        return weights.to_module(self._engine, dtype)

    @entry_point
    def save(self, path: Path, *, trainable_only: bool = False, metadata: Any = None) -> None:
        """Save the weights, optimizer state, step and randomness. An older file survives a crash.

        Args:
            path: The safetensors file to write; a folder if the state is split across devices.
                It may be an s3://, gs:// or az:// address, as may any path to load or export.
                A name that ends in .keras or .h5 gives Keras's own file, for a Keras model.
                Another format's suffix is refused, and so is a file of another kind at this path.
            trainable_only: Whether to keep only checksums of the frozen weights. The file then
                loads into a model that already has them, and into no other.
            metadata: Anything that JSON holds, such as class names. `adapters.describe` returns it.
        """
        self._save(path, trainable_only=trainable_only, metadata=metadata)

    @entry_point
    def load(self, path: Path) -> None:
        """Fill this model from what `save` wrote. Needs no data; on an error, changes nothing.

        Args:
            path: A save of a model that was built the same way. For inference, the optimizer may
                be left out.
        """
        if pretrained.is_keras_file(self._engine, path):
            self.load_weights(path)
        else:
            with self._engine.lock:
                model_state.load(self._engine, path)
            self._best_files.loaded(path, is_whole=True)

    @entry_point
    def load_weights(
        self,
        path: Weights,
        *,
        strict: bool = True,
        rename: Rename = None,
        skip: str | Iterable[str] | None = None,
    ) -> LoadReport:
        """Take params and states by path, and return the paths `loaded`, `missing` and `unused`.

        Args:
            path: A safetensors file, index or folder; an .npz, Flax msgpack or Orbax checkpoint;
                anything that `save` wrote; a dict of arrays; or, for a Keras model, Keras's files.
            strict: Whether a missing or unused name is an error.
            rename: A dict from the file's names to paths, or a function of `name` that returns a
                path. A function of `(name, array)` may also return `(path, array)`, or a dict of
                several arrays by path. None drops the entry.
            skip: Globs of weights to leave as they are, such as a head of another size. Those, and
                the file's entries for them, are in none of the three lists.
        """
        is_keras = pretrained.is_keras_file(self._engine, path)
        read = pretrained.load_keras_file if is_keras else pretrained.load_weights
        skipped = () if skip is None else globs("skip", skip)
        with self._engine.lock:
            report = read(self._engine, path, strict, rename, skipped)
        self._best_files.loaded(path, is_whole=not (report.missing or skipped))
        return report

    @entry_point
    def export(self, path: Path) -> None:
        """Write the prediction function and its weights, for `jax.export.deserialize`.

        Args:
            path: The file to write. The function in it takes any number of rows, and sequences
                of any length if the model pads. Another format's suffix is refused, and so is a
                file of another kind at this path.
        """
        export(built_copy(self._engine), path)

    @property
    @up_to_date
    def optimizer(self) -> Any:
        """The optimizer. Assigning starts the new one afresh, on the present weights.

        A Keras optimizer comes as a stand-in, whose `learning_rate` is the model's.
        """
        optimizers = self._engine.step_config.optimizers
        if optimizers and optimizers.sole_foreign:
            return optimizers.sole_foreign.of_model(self)
        return self._engine.config.optimizer

    @optimizer.setter
    def optimizer(self, value: Any) -> None:
        self._engine.recompile(optimizer=value)

    loss = _option("loss", "The loss, as it was given. Assignable.")
    metrics = _option("metrics", "The metrics, as they were given. Assignable.")

    @property
    @up_to_date
    def opt_state(self) -> PyTree:
        """The optimizer's state, a dict of several by pattern, or None before there is one."""
        return weights.read(self._engine, "opt_state")

    params = _weights(
        "params",
        "The weights that train, or None before there are any. Assigning restarts the average.",
    )
    states = _weights(
        "states", "The module's other state, such as BatchNorm statistics. Assignable."
    )

    @property
    @up_to_date
    def ema_params(self) -> Params:
        """The moving average of the params, or None without `ema=`. Assignable."""
        return weights.read(self._engine, "ema_params")

    @ema_params.setter
    def ema_params(self, value: Params) -> None:
        with self._engine.state.locked():  # Raises unless built: only then is there an average.
            weights.assign(self._engine, ema_params=value)

    @property
    def use_ema(self) -> bool:
        """Whether validation, `evaluate`, `predict`, `to_module` and `export` use the average."""
        return self._engine.config.use_ema

    @use_ema.setter
    def use_ema(self, value: bool) -> None:
        if bool(value) != self.use_ema:
            self._engine.configure(use_ema=bool(value))

    @property
    def freeze(self) -> FreezeSpec:
        """What is frozen. Assigning, between two fits, starts the optimizer afresh."""
        return self._engine.config.freeze

    @freeze.setter
    def freeze(self, value: FreezeSpec) -> None:
        self._engine.recompile(freeze=value)

    @property
    def allow(self) -> tuple[str, ...]:
        """The names of the refusals that are lifted. Assignable."""
        return self._engine.step_config.allow

    @allow.setter
    def allow(self, value: Allow) -> None:
        self._engine.configure(allow=value)

    @property
    def step(self) -> int:
        """How many updates are done."""
        return self._engine.state.number("step") if self._engine.built else 0

    @property
    @up_to_date
    def learning_rate(self) -> Any:
        """The rate if the optimizer exposes it, a dict of several, or None. Assignable."""
        rates = self._engine.learning_rates() if self._engine.built else {}
        if rates.keys() <= {"learning_rate"}:
            return rates.get("learning_rate")
        return {key.partition("/")[2]: rate for key, rate in rates.items()}

    @learning_rate.setter
    def learning_rate(self, value: float | dict[str, float]) -> None:
        weights.set_learning_rate(self._engine, value)

    @property
    def run_eagerly(self) -> bool:
        """Whether steps run without compiling. Assignable."""
        return self._engine.config.run_eagerly

    @run_eagerly.setter
    def run_eagerly(self, value: bool) -> None:
        self._engine.configure(run_eagerly=value)

    @entry_point
    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may well keep its own note of an argument, before or after passing it on.
        if "_fixed" not in vars(self) and name in ("optimizer", "loss", "metrics"):
            return
        given = vars(self).get("_fixed", {}).get(name, value)
        if given is not value and not (isinstance(value, int | float | str) and given == value):
            raise AttributeError(
                f"{name} is fixed when a Model is made, so assigning it would change nothing. Make "
                f"another with the new {name}, and give it this one's params= and states=."
            )
        if name[0] != "_" and "_fixed" in vars(self) and self._is_of_module(name):
            return setattr(self._module(), name, value)
        if name == "trainable" and "_fixed" in vars(self) and self._wraps_keras():
            raise AttributeError(f"Assigning `trainable` would change nothing. {INSTEAD[name]}")
        super().__setattr__(name, value)

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> Any:
            if name[0] != "_" and "_engine" in vars(self):
                if self._is_of_module(name):
                    return getattr(self._module(), name)
                if name in INSTEAD and self._wraps_keras():
                    raise AttributeError(f"This adapters.Model has no {name}. {INSTEAD[name]}")
            return self.__getattribute__(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the compiled Keras model that this one wraps.

        Args:
            *args: Its inputs.
            **kwargs: Its other arguments, such as `training`.
        """
        if self._engine.link is None:
            raise TypeError(
                "This Model cannot be called. Use model.predict(x), or model.to_module()."
            )
        self._engine.link.linked.require_outside()
        return self._module()(*args, **kwargs)

    def _is_of_module(self, name: str) -> bool:
        """Whether an attribute is that of a module that trains in place, and none of ours."""
        link, is_ours = self._engine.link, name in vars(self) or hasattr(type(self), name)
        return link is not None and not is_ours and hasattr(link.linked.module, name)

    def _module(self) -> Any:
        engine = self._engine
        assert engine.link is not None
        # The user may be tracing, as for a gradient by the inputs.
        with jax.core.eval_context(), devices.set_aside(), engine.link.during_call(engine, ""):
            return engine.link.module(engine)

    @contextlib.contextmanager
    def _in_hook(self, is_of_batch: bool) -> Iterator[None]:
        """Callbacks may read and assign such a module's weights. Keras's batch hooks must ask."""
        engine, link = self._engine, self._engine.link
        if link and not is_of_batch:
            link.write(engine)
        yield
        if link:
            link.read(engine)

    @up_to_date
    def __repr__(self) -> str:
        engine = self._engine
        params = engine.abstract_state(Batch(None)).params if engine.built else self.params
        return summary.describe(type(self).__name__, engine, params, self.step)

    def _wraps_keras(self) -> bool:
        return self._engine.start.adapter._info().describes_outputs

    @up_to_date
    def __getstate__(self) -> dict[str, Any]:
        # `_fixed` only serves `__setattr__`, so it keeps no value that is not an attribute too.
        return vars(self) | {"_fixed": {name: vars(self).get(name, ...) for name in self._fixed}}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = memo[id(self)] = object.__new__(type(self))  # Its loss may be one of its methods.
        state = self.__getstate__()
        if id(self._engine) not in memo:
            memo[id(self._engine)] = pickling.copy_engine(self._engine, memo)
        other.__setstate__(copy.deepcopy(state, memo))
        return other

    def _higher_is_better(self, key: str) -> bool | None:
        return self._engine.higher_is_better(key)

    @entry_point
    def _params_are_finite(self) -> bool:
        return self._engine.state.params_are_finite()

    @entry_point
    def _save(
        self,
        path: Path,
        weights_only: bool = False,
        trainable_only: bool = False,
        metadata: Any = None,
    ) -> None:
        own = {} if metadata is None else {"metadata": checked_metadata(metadata)}
        if pretrained.can_save_keras_file(self._engine, path) and not trainable_only:
            if own:
                raise ValueError(
                    "Nothing was written: Keras's files have no place for metadata. End the name "
                    "with .safetensors, or leave metadata out."
                )
            return pretrained.save_keras_file(self._engine, path)
        engine, noted = built_copy(self._engine), self._best_files.meta | own
        model_state.save(engine, path, weights_only, trainable_only, noted)

    def _require_writable(self, path: Path) -> None:
        if pretrained.can_save_keras_file(self._engine, path):
            all_processes().on_first(
                lambda: file_kinds.check_keras(path, pretrained.suffix_of(path))
            )
        else:
            all_processes().on_first(lambda: file_kinds.check_save(path))
        all_processes().on_first(lambda: stores.require_writable(stores.resolve(path)))

    @property
    def _best_files(self) -> best_files.BestFiles:
        return best_files.of(self._engine)


def _make_engine(given: ModelConfig) -> Engine:
    """Check the arguments of `Model`, adapt its module, and make its engine."""
    config = given.replace(module=None, params=None, states=None, sharding=None)
    require_shallow(params=given.params, states=given.states)
    adapt = partial(
        adapt_with_options,
        *(given.module, config.method, config.inject, config.inference),
        optimized=config.optimizer is not None,
        for_losses=Objective(config.loss, config.metrics).calls_module,
    )
    adapter = adapt()
    linked = adapter._info().link(given.module) if may_link.get() else None
    if linked and config.seed is None:
        # Each process draws other seeds, unless the script has set one.
        own_seeds = jax.process_count() == 1 or linked.seed is not None
        adapt = partial(adapt, own_seeds=own_seeds)
        adapter = with_calling(adapter, own_seeds=own_seeds)
        config = config.replace(seed=linked.seed)
    if linked and linked.is_eager:
        config = config.replace(run_eagerly=True)
    start = StartingWeights(adapter).given(given.params, given.states)
    placement = by_default(start.adapter) if given.sharding is None else OnMesh(given.sharding)
    config = config.replace(**adapter._info().filled(config.having(Use.TRAINER)))
    engine = Engine(config, start, placement)
    if linked:
        engine.link = Link(linked, adapt, follows_seed=given.seed is None)
    return engine
