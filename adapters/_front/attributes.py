"""What can be read from a `Model`, and what can be assigned to it."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax

from adapters._core import meshes
from adapters._core.batch import Batch
from adapters._core.contract import declared_by
from adapters._core.refusals import Allow, allowed
from adapters._core.trees import Params, PyTree, States
from adapters._front.assembly import lasting
from adapters._front.entry import entry_point, up_to_date
from adapters._front.keras_habits import INSTEAD
from adapters._reports.description import describe
from adapters._runtime import weights
from adapters._runtime.engine import Engine
from adapters._step.freeze import FreezeSpec

FIXED = (
    *("module", "seed", "ema", "accumulate_steps", "precision", "remat", "on_nonfinite"),
    *("sharding", "steps_per_execution", "trainer", "method", "inject", "inference", "preprocess"),
)
"""The constructor's arguments that cannot change afterwards."""


class Attributes:
    """The properties of `Model`."""

    _engine: Engine
    _fixed: dict[str, Any]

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
        with jax.core.eval_context(), meshes.set_aside(), engine.link.during_call(engine, ""):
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
        return describe(
            type(self).__name__, engine.start.adapter, engine.options, params, self.step
        )

    def _wraps_keras(self) -> bool:
        return declared_by(self._engine.start.adapter).describes_outputs

    @property
    @up_to_date
    def optimizer(self) -> Any:
        """The optimizer. Assigning starts the new one afresh, on the present weights.

        A Keras optimizer comes as a stand-in, whose `learning_rate` is the model's.
        """
        optimizers = self._engine.recipe.optimizers
        if optimizers and optimizers.sole_foreign:
            return optimizers.sole_foreign.of_model(self)
        return self._engine.options["optimizer"]

    @optimizer.setter
    def optimizer(self, value: Any) -> None:
        self._engine.recompile(optimizer=value)

    @property
    @up_to_date
    def loss(self) -> Any:
        """The loss, as it was given. Assignable."""
        return self._engine.options["loss"]

    @loss.setter
    def loss(self, value: Any) -> None:
        self._engine.configure(loss=value)

    @property
    @up_to_date
    def metrics(self) -> Any:
        """The metrics, as they were given. Assignable."""
        return self._engine.options["metrics"]

    @metrics.setter
    def metrics(self, value: Any) -> None:
        self._engine.configure(metrics=value)

    @property
    @up_to_date
    def opt_state(self) -> PyTree:
        """The optimizer's state, a dict of several by pattern, or None before there is one."""
        return weights.read(self._engine, "opt_state")

    @property
    @up_to_date
    def params(self) -> Params:
        """The weights that train, or None before there are any. Assigning restarts the average."""
        return weights.read(self._engine, "params")

    @params.setter
    def params(self, value: Params) -> None:
        weights.assign(self._engine, params=value)

    @property
    @up_to_date
    def states(self) -> States:
        """The module's other state, such as BatchNorm statistics. Assignable."""
        return weights.read(self._engine, "states")

    @states.setter
    def states(self, value: States) -> None:
        weights.assign(self._engine, states=value)

    @property
    @up_to_date
    def ema_params(self) -> Params:
        """The moving average of the params, or None without `ema=`. Assignable."""
        return weights.read(self._engine, "ema_params")

    @ema_params.setter
    def ema_params(self, value: Params) -> None:
        with self._engine.state.borrowed():  # Raises unless built: only then is there an average.
            weights.assign(self._engine, ema_params=value)

    @property
    def use_ema(self) -> bool:
        """Whether validation, `evaluate`, `predict`, `to_module` and `export` use the average."""
        return self._engine.options["use_ema"]

    @use_ema.setter
    def use_ema(self, value: bool) -> None:
        if bool(value) != self.use_ema:
            self._engine.configure(use_ema=bool(value))

    @property
    def freeze(self) -> FreezeSpec:
        """What is frozen. Assigning, between two fits, starts the optimizer afresh."""
        return self._engine.options["freeze"]

    @freeze.setter
    def freeze(self, value: FreezeSpec) -> None:
        self._engine.recompile(freeze=lasting(value))

    @property
    def allow(self) -> tuple[str, ...]:
        """The names of the refusals that are lifted. Assignable."""
        return self._engine.recipe.allow

    @allow.setter
    def allow(self, value: Allow) -> None:
        self._engine.configure(allow=allowed(value))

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
        return self._engine.settings.eager

    @run_eagerly.setter
    def run_eagerly(self, value: bool) -> None:
        self._engine.run_eagerly(bool(value))
