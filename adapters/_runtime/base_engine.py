"""A model's steps and its one state, kept in agreement when an option changes."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from adapters._core.batch import Batch, input_names, label_input
from adapters._core.contract import calling_of, refrozen
from adapters._core.keys import seed_key
from adapters._core.paths import by_path
from adapters._core.trees import PyTree, require_fit, shapes_of
from adapters._core.wrapping import with_calling
from adapters._runtime import global_batches
from adapters._runtime.checks import Checks
from adapters._runtime.initialize import Computed, compute_in_place
from adapters._runtime.live_state import LiveState
from adapters._runtime.placement import OneDevice, Placement, by_default
from adapters._runtime.restarting import Regroup, Restart
from adapters._runtime.rows import Rows
from adapters._runtime.starting_weights import StartingWeights
from adapters._runtime.traced import Inputs, Settings
from adapters._runtime.training import Donating, flush_program
from adapters._runtime.under_mesh import steps_for
from adapters._step.first_weights import require_values
from adapters._step.forward import losses_call_module
from adapters._step.learning_rates import find_rates
from adapters._step.state import TrainState
from adapters._step.steps import Steps

MakeSteps = Callable[..., Steps]


class BaseEngine:
    """The part of `Engine` that reads no data source. Its `steps` are `make(adapter, **options)`.

    Attributes:
        sample: The shapes of the batch that the state was built from.
        version: Replaced whenever the programs that were handed out no longer hold.
    """

    settings: Settings
    checks: Checks

    def __init__(
        self, make: MakeSteps, start: StartingWeights, settings: Settings, seed: int, **options: Any
    ) -> None:
        self.make_steps, self.seed = make, seed
        self._state: LiveState | None = None
        self.sample: Batch | None = None
        self.options: dict[str, Any] = options
        self._place(settings, start)

    def configure(
        self,
        start: StartingWeights | None = None,
        regroup: Regroup | None = None,
        **changes: Any,
    ) -> None:
        """Make the steps anew, with some options changed. An error changes nothing.

        Pass `regroup` if layers of the user's own module have been frozen or unfrozen.
        """
        start, options = (start or self.start).with_automatic_axes(), self.options | changes
        if calling_of(start.adapter).optimized != (optimized := options["optimizer"] is not None):
            start = start._replace(adapter=with_calling(start.adapter, optimized=optimized))
        steps = self._steps_for(self.placement, start, options)
        if self.built:
            restart = Restart(steps, changes.keys(), regroup, self.rate_paths.values())
            if restart.is_needed or changes.keys() & {"loss", "loss_weights"}:
                self._carry_over(restart)
            self.state.freeze = steps.recipe.freeze  # The old one holds the old adapter's weights.
        if changes.keys() & {"loss", "metrics"}:
            self.checks.start_again()
        self.start: StartingWeights = start
        self.options, self.steps, self.recipe = options, steps, steps.recipe
        signature = steps.adapter.input_signature()
        self._input_names, self._label_input = input_names(signature), label_input(signature)
        self._forget()

    def follow_mesh(self) -> None:
        """Take the mesh that the user has set, unless the model has a place already."""
        if not self.built and isinstance(self.placement, OneDevice):
            placement = by_default(self.start.adapter)
            self._place(self.settings._replace(placement=placement), self.start)

    def steps_on(self, placement: Placement) -> Steps:
        return self._steps_for(placement, self.start, self.options)

    def recompile(self, **changes: Any) -> None:
        """Like `configure`, and follow what the user has frozen or unfrozen on their module."""
        old, start = self.start, self.start.refrozen()
        regroup = None if start is old else lambda *weights: refrozen(old.adapter, *weights)[1:]
        self.configure(start, regroup, **changes)

    def unbuild(self) -> None:
        self._state = self.sample = None

    def run_eagerly(self, eager: bool) -> None:
        self.settings = self.settings._replace(eager=eager)
        self._forget()

    @property
    def built(self) -> bool:
        return self._state is not None

    @property
    def state(self) -> LiveState:
        if self._state is None:
            raise RuntimeError(
                "The model has no weights yet, because it has seen no data. "
                "Call model.init(x), fit or load first."
            )
        return self._state

    def abstract_state(self, batch: Batch) -> TrainState:
        """The shapes of the state: of the live one, or of the one that this batch would build."""
        if self.built:
            with self.state.borrowed() as state:
                return shapes_of(state)
        key = jax.eval_shape(lambda: jax.random.PRNGKey(0))
        return shapes_of(jax.eval_shape(self.steps.init, key, shapes_of(batch)))

    def build(self, batch: Batch) -> None:
        """Make the state, unless there is one. One that was loaded without a sample must fit."""
        if self.sample is not None:
            return
        batch = global_batches.first_row(batch, self.peers)
        key = seed_key(self.seed)
        if not self.built:
            require_values(self.start.adapter)
            state, new = self._computed(self.steps.init, key, batch)
            self.adopt(state, shapes_of(batch))
            return self.state.claim(new)
        if not self.is_lent(batch):
            loaded, needed = self.abstract_state(batch), jax.eval_shape(self.steps.init, key, batch)
            for field in ("params", "states"):
                require_fit(field, *(by_path(getattr(one, field)) for one in (loaded, needed)))
        self.sample = shapes_of(batch)

    def is_lent(self, batch: Batch) -> bool:
        """Whether the losses call the module themselves, so this batch need not be its input."""
        return losses_call_module(self.recipe.objective, batch)

    def adopt(self, state: TrainState, sample: Batch | None = None) -> None:
        """Make this the live state. With the first state, keep the shapes of its `sample`."""
        if self._state is None:
            self._state, self.sample = LiveState(state, self.placement, self.recipe.freeze), sample
        elif self._state.set(state):
            self._forget()

    def compute(self, f: Callable[..., TrainState], *arguments: PyTree) -> TrainState:
        """Run a function that makes a state, so that each array is born where it belongs."""
        return self._computed(f, *arguments).state

    def flush(self) -> None:
        """Update from the batches that are left over from accumulating."""
        if self.waiting(held_too=True):
            self._flush.run(self.state, first=True, may_fail=True)

    def waiting(self, held_too: bool = False) -> int:
        """The batches accumulated since the last update. `held_too` counts stopped members too."""
        return self.state.number("pending/batches") if "pending/batches" in self.state.paths else 0

    def learning_rates(self) -> dict[str, float]:
        """The exposed learning rates, by log key."""
        return {key: self.state.number(path) for key, path in self.rate_paths.items()}

    @functools.cached_property
    def rate_paths(self) -> dict[str, str]:
        """Where the state holds each exposed learning rate, by log key."""
        optimizers = self.recipe.optimizers
        return find_rates(self.state.paths, optimizers.patterns if optimizers else [])

    @functools.cached_property
    def rows(self) -> Rows:
        """Where the rows of a batch go."""
        with self.state.borrowed() as state:
            return self.placement.rows(state.params, state.states)

    @functools.cached_property
    def _flush(self) -> Donating:
        inputs = Inputs(self.abstract_state(Batch(None)), Batch(None), fixed=self.state.fixed)
        return flush_program(self.steps, self.settings, inputs)

    def _follow_x64(self) -> None:
        if self.built and self.state.narrow():
            self._forget()

    def _forget(self) -> None:
        """Drop all that was derived from the steps or from the shapes of the state."""
        self.version = object()
        for cached in ("rate_paths", "rows", "_flush"):
            vars(self).pop(cached, None)

    def _place(self, settings: Settings, start: StartingWeights) -> None:
        self.placement = placement = settings.placement.for_module(start.adapter)
        self.settings, self.peers = settings._replace(placement=placement), placement.peers
        precision, preprocess = self.options.get("precision"), self.options["preprocess"]
        self.checks = Checks(precision, preprocess, self.peers.count)
        self.configure(start)

    def _steps_for(self, placement: Placement, start: StartingWeights, options: Any) -> Steps:
        return steps_for(placement, functools.partial(self.make_steps, **options), start.adapter)

    def _computed(self, f: Callable[..., TrainState], *arguments: PyTree) -> Computed:
        if not self.settings.eager:
            return compute_in_place(f, arguments, self.placement)
        with self.placement.entered():
            return Computed(f(*jax.device_put(arguments)))

    def _carry_over(self, restart: Restart) -> None:
        """Finish the old steps' update, and give a new optimizer or `freeze` a state of its own."""
        self._follow_x64()
        if restart.is_needed:
            jax.eval_shape(restart.state_after, self.abstract_state(Batch(None)))
        self.flush()
        if restart.is_needed:
            with self.state.borrowed() as state:
                new = self.compute(restart.state_after, state)
                self.state.set(new, restart.steps.recipe.freeze)
