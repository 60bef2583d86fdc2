"""The forward pass: call the module and score its predictions. Its first call makes the weights."""

import functools
import itertools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from adapters._core import batch as batches
from adapters._core import trees
from adapters._core.added import Added, collect
from adapters._core.batch import Batch, count_rows
from adapters._core.contract import Adapter, Call, OutputStates, Weights
from adapters._core.errors import listing
from adapters._core.outputs import LOGITS, OwnLoss, own_loss_of, without_own_loss
from adapters._core.paths import by_path
from adapters._core.trees import Params, Preds, PyTree, States, with_zeros
from adapters._core.wrapper import has_forward, with_calling
from adapters._jaxpr.analysis import are_probabilities, flow, part
from adapters._jaxpr.head import Head, with_heads
from adapters._scoring import chunked
from adapters._scoring.labels import OUTPUTS, OutputInfo
from adapters._scoring.module_for_loss import Called, FirstCall, ModuleForLoss, Reference, StandIn
from adapters._step.objective import Losses, Objective, Terms, for_gradient, total
from adapters._step.report import Report, log_values
from adapters._step.state import TrainState
from adapters._wrappers.call_options import method_name

if TYPE_CHECKING:
    from adapters._step.trainable import Freeze

_ONE_EXAMPLE = (
    "The module seems to be written for a single example, but it is given a batch. Map it over "
    "the rows with jax.vmap, as in lambda params, x: jax.vmap(f, (None, 0))(params, x), or with "
    "its framework's vmap. If it does take batches, x has an axis too many."
)


class Outcome(NamedTuple):
    """What a forward pass gives. `terms` are those of `losses`, as the gradient divides them."""

    preds: Preds
    states: States
    losses: Losses
    terms: Terms


class Forward(NamedTuple):
    """The module on one batch, in one mode, as a function of its params.

    If the batch is part of another, `whole` has that one's weight and count for each loss term.
    """

    adapter: Adapter
    objective: Objective
    state: TrainState
    batch: Batch
    training: bool
    whole: jax.Array | None = None
    freeze: "Freeze | None" = None

    def __call__(self, params: Params) -> Outcome:
        state, preds, states, added = self.state, None, self.state.states, Added.nothing()
        heads: dict[int, Head] = {}
        if not losses_call_module(self.objective, self.batch):
            self._look_at_outputs()
            run = functools.partial(self._run, params)
            classes = self.objective.class_counts.get(self.training)
            ((preds, _, states), added), heads = (
                with_heads(run, classes) if classes else (run(), {})
            )
        module = ModuleForLoss(self.adapter, params, states, self.training, state.key())
        offer = self._offer(params, preds, added, module)
        widened = zip(
            *map(jax.tree.leaves, (without_own_loss(preds), offer["y_pred"])), strict=True
        )
        heads |= {id(new): heads[id(old)] for old, new in widened if id(old) in heads}
        scale = 1 if state.loss_scale is None else state.loss_scale.factor
        losses = self.objective.losses(offer, added, chunked.Heads(heads, scale))
        terms = for_gradient(losses.terms, state.mean_weights, self.whole)
        return Outcome(preds, trees.cast_like(module.states, state.states), losses, terms)

    def loss(self, params: Params) -> jax.Array:
        """The whole loss, for an optimizer that tries other params."""
        return total(self(params).terms)

    def report(
        self, params: Params, outcome: Outcome, grads: Params = None, overflowed: Any = None
    ) -> Report:
        """The loss terms and the metrics of an outcome, and of its gradient if there is one."""
        adapter, objective, state, batch, training, *_ = self
        preds, added = outcome.preds, outcome.losses.added
        if objective.reads_predictions and losses_call_module(objective, batch):
            (preds, _, _), added = self._run(params)  # For the metrics alone: it changes no state.
        module = ModuleForLoss(adapter, params, state.states, training, state.key()).on_trial()
        offer = self._offer(params, preds, added, module)
        offer |= {} if grads is None else {"grads": grads}
        if not (sums := objective.sums(outcome.losses, offer, overflowed)):
            raise ValueError("There is nothing to evaluate. Pass loss= or metrics= to Model.")
        sources = tuple(term.source for term in outcome.terms.values() if term.source and training)
        scored = tuple(objective.scored(offer))
        return Report.of(log_values(sums), without_own_loss(preds), outcome.states, scored, sources)

    def _run(self, params: Params) -> tuple[OutputStates, Added]:
        adapter, _, state, batch, training, *_ = self
        if batch.x is None:
            raise ValueError(
                "x is None, so there are no predictions for a loss or metric to read. Pass data, "
                "let preprocess= make it, or write a loss that asks for `module` and calls that."
            )
        apply = adapter.apply(params, state.states, training, state.key())
        out, added = call(adapter, apply, batch.x, batch.y)
        _check_rows(batch, out.preds)
        return out, added

    def _offer(self, params: Params, preds: Preds, added: Added, module: Any) -> dict[str, Any]:
        """All that a loss or metric may ask for."""
        state, batch, training = self.state, self.batch, self.training

        def apply(params: Params, *inputs: Any, training: bool = training, **named: Any) -> Preds:
            adapter = _by_method(self.adapter, named)
            f = adapter.apply(params, state.states, training, named.pop("rng", state.key()))
            if len(inputs) == 1 and not named:
                return call(adapter, f, inputs[0], batch.y)[0].preds
            with collect():
                f = batches.with_labels(f, adapter.input_signature(), batch.y)
                return f(*inputs, **named).preds

        offer = _offer_without_weights(batch, training, state.key(), state.step)
        offer |= {"y_pred": trees.widen(without_own_loss(preds))}
        offer |= {"params": params, "states": state.states}
        offer |= {} if state.ema_params is None else {"ema_params": state.ema_params}
        offer |= {} if preds is None else {OUTPUTS: self._outputs(added, own_loss_of(preds))}
        base = Reference(params, state.states, state.key(), self._moving)
        offer |= {"reference": StandIn(self.adapter, base.make)}
        return offer | {"apply": apply, "module": module}

    def _moving(self) -> tuple[set[str], set[str]]:
        """The paths of the params that train, and in training of the states that are not frozen."""
        params, states = self.state.params, self.state.states
        if self.freeze is None:
            return set(), set()
        free = by_path(states).keys() - self.freeze.held(params, states) if self.training else set()
        return self.freeze.trainable(params), free

    def _look_at_outputs(self) -> None:
        """Once for each mode, find the outputs that are probabilities or have many classes."""
        objective, training = self.objective, self.training
        has_own_loss = self.adapter._info().ignore_label is not None
        if (objective.minds_scale or has_own_loss) and training not in objective.probabilities:
            trace = jax.make_jaxpr(lambda params: self._run(params)[0].preds, return_shape=True)
            try:
                jaxpr, preds = trace(self.state.params)
                found = list(itertools.compress(by_path(preds), are_probabilities(jaxpr)))
            except jax.errors.JAXTypeError:  # It works only when run eagerly.
                found, preds = [], None
            objective.class_counts[training] = chunked.class_counts(preds)
            objective.probabilities[training] = found

    def _outputs(self, added: Added, own: OwnLoss | None) -> OutputInfo:
        self._look_at_outputs()
        info, known = self.adapter._info(), self.objective.probabilities
        masks = added.masks if info.describes_outputs else {}
        if own is not None and own.ignore_label is not None:
            masks = {LOGITS: jnp.asarray(own.y_true != own.ignore_label)}
        return OutputInfo(info.output_names, masks, known.get(self.training, ()), own)


def losses_call_module(objective: Objective, batch: Batch) -> bool:
    """Whether calling the module is left to the losses, as it must be without any data."""
    return objective.calls_module or (batch.x is None and not objective.reads_predictions)


def call(adapter: Adapter, f: Call, x: PyTree, y: PyTree = None) -> tuple[OutputStates, Added]:
    """Call what the adapter's `init` or `apply` gave, and collect what the module adds."""
    with collect() as added, part("module"):
        out = batches.call_with(f, adapter.input_signature(), x, y)
    if not isinstance(out, OutputStates):
        raise TypeError(
            f"An adapter must return OutputStates(preds, params, states), got "
            f"{type(out).__name__}. adapters.testing.check_adapter shows what else it breaks."
        )
    return out, added


def _offer_without_weights(batch: Batch, training: bool, key: Any, step: Any) -> dict[str, Any]:
    offer = {"y_true": batch.y, "y_pred": None, "x": batch.x, "sample_weight": batch.sample_weight}
    offer |= {"training": training, "rng": trees.named_key(key, "loss"), "step": step}
    return offer | {"batch": batches.as_given(batch), OUTPUTS: OutputInfo()}


def _by_method(adapter: Adapter, named: dict[str, Any]) -> Adapter:
    """The adapter for the `method=` among a call's keywords, which is taken out of them."""
    if "method" not in named or "method" in batches.input_names(adapter.input_signature())[0]:
        return adapter
    name = named.pop("method")
    return with_calling(adapter, method=method_name(name), is_side_call=True) if name else adapter


def _check_rows(batch: Batch, preds: Preds) -> None:
    """The arrays of a batch may differ in length, but something must have the labels' rows."""
    rows = count_rows(batch)
    lengths = {p: a.shape[0] for p, a in by_path(batch).items() if getattr(a, "shape", ())}
    others = (getattr(leaf, "shape", ())[:1] for leaf in jax.tree.leaves((batch.x, preds)))
    if lengths and (rows,) not in others:
        sizes = ", ".join(f"{path} has {length}" for path, length in lengths.items())
        raise ValueError(
            f"The batch has parts of different lengths: {sizes}. No input and no output of the "
            f"module has {rows} rows. Give each row one label."
        )


def unfilled(adapter: Adapter) -> list[str]:
    """The paths of the weights that are only shapes. In `first_weights`, zeros stand for them."""
    parts = map(by_path, adapter._info().known_weights())
    return [path for part in parts for path, weight in part.items() if trees.is_abstract(weight)]


def require_values(adapter: Adapter, apart_from: Collection[str] = ()) -> None:
    if empty := [path for path in unfilled(adapter) if path not in apart_from]:
        raise ValueError(
            f"The module has only the shapes of {listing(empty, 8)}, as eval_shape gives them. "
            "Fill them with model.load_weights, which also takes a dict of arrays by path."
        )


def first_weights(adapter: Adapter, objective: Objective, key: jax.Array, batch: Batch) -> Weights:
    """The params and states that the module's first call makes: on the batch, or from a loss."""
    weights, module = adapter.initial_weights(), FirstCall(adapter)
    if not losses_call_module(objective, batch):
        if weights is None or adapter._info().needs_init:
            return _from_batch(adapter, objective, key, batch)
        params, states = with_zeros(weights)

        def forward(params: Params) -> object:
            return call(adapter, adapter.apply(params, states, True, key), batch.x, batch.y)

        return adapter._with_added_params(params, key, forward), states

    def apply(params: Params, *inputs: Any, **named: Any) -> Preds:
        return module.make(_by_method(adapter, named), *inputs, **named)

    def run(params: Params) -> Outcome:
        state = TrainState(params, states, None, jnp.int32(0), key, ema_params=params)
        return Forward(adapter, objective, state, batch, training=True)(params)

    try:
        if weights is not None:
            params, states = with_zeros(weights)
            return adapter._with_added_params(params, key, run), states
        if not (objective.reads_predictions or (batch.y is None and objective.needs_labels)):
            offer = _offer_without_weights(batch, True, key, jnp.int32(0))
            offer |= dict.fromkeys(("params", "states", "ema_params"))
            offer |= {"reference": StandIn(adapter, module.make)}
            objective.dry_run(offer | {"apply": apply, "module": module})  # It raises `Called`.
    except Called as first:
        is_side_call = first.adapter._get_calling().is_side_call
        # Only the forward pass is sure to make every weight.
        if not (is_side_call and batch.x is not None and has_forward(adapter)):
            inputs, named = with_zeros((first.inputs, first.named))
            with collect():
                init = with_calling(first.adapter, is_side_call=False).init(key)
                return init(*inputs, **named)[1:]
    except (TypeError, AttributeError, ValueError, LookupError):
        # `init` and `predict` give the module's inputs, which may not be the batch of its loss.
        if weights is not None and (batch.x is None or not has_forward(adapter)):
            raise
    return _from_inputs(adapter, key, batch)


def _from_inputs(adapter: Adapter, key: jax.Array, batch: Batch) -> Weights:
    if batch.x is None:
        raise ValueError(
            "The module makes its weights from its first inputs, but x is None and no loss gets "
            "as far as calling it. Pass data, let a loss ask for `module` and call that, or "
            "call model.init(x) first."
        )
    return call(adapter, adapter.init(key), batch.x, batch.y)[0][1:]


def _from_batch(adapter: Adapter, objective: Objective, key: jax.Array, batch: Batch) -> Weights:
    """Like `_from_inputs`, but refuses a module that is written for a single example."""
    inputs = Batch(batch.x, batch.y if batches.label_input(adapter.input_signature()) else None)
    if batch.x is None or not batches.is_regular(inputs):
        return _from_inputs(adapter, key, batch)

    def run(x: PyTree, y: PyTree) -> Preds:
        with collect():
            return call(adapter, adapter.init(key), x, y)[0].preds

    def outputs(*rows: int) -> PyTree:
        """The shapes that inputs with these leading axes give; None if they fail or are unread."""
        given = jax.tree.map(lambda a: jax.ShapeDtypeStruct(rows + a.shape[1:], a.dtype), inputs)
        try:
            jaxpr, shapes = jax.make_jaxpr(run, return_shape=True)(*given[:2])
        except Exception:
            return None
        is_read = any(flow(jaxpr, [1] * len(jaxpr.in_avals)))
        return [leaf.shape for leaf in jax.tree.leaves(shapes)] if is_read else None

    try:
        (preds, params, states), _ = call(adapter, adapter.init(key), batch.x, batch.y)
    except (TypeError, ValueError, IndexError, AssertionError) as error:
        if outputs() is None:
            raise
        raise ValueError(f"{_ONE_EXAMPLE} On the batch it raised: {error}") from error
    if objective.needs_labels and inputs.y is None:
        rows, shapes = count_rows(inputs), [jnp.shape(leaf) for leaf in jax.tree.leaves(preds)]
        # In a square batch, a matmul over the rows passes for one over the features.
        is_square = any(leaf.shape == (rows, rows) for leaf in jax.tree.leaves(inputs))
        if is_square or not any(rows in shape for shape in shapes):
            more = outputs(rows + 1)
            if more in (None, shapes) and (one := outputs()) and (more is None or one == shapes):
                raise ValueError(f"{_ONE_EXAMPLE} Its outputs do not have a row for each label.")
    return params, states
