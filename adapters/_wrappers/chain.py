"""Modules of any frameworks, one after another."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core import contract
from adapters._core.batch import call_with, label_input
from adapters._core.call_config import CallConfig
from adapters._core.contract import Adapter, Call, ModuleInfo, OutputStates, WeightOrigin, Weights
from adapters._core.errors import listing, not_among, noted
from adapters._core.paths import by_path, join
from adapters._core.registry import adapt
from adapters._core.trees import Params, PyTree, States, named_key, select, shapes_of
from adapters._core.wrapper import starting_from, with_calling

_P = inspect.Parameter
_FOR_ALL_STAGES = ("inject", "inference", "frozen", "held", "allow", "seen")


def chain(**stages: Any) -> "Chain":
    """Join modules of any frameworks into one, which feeds each stage's output to the next.

    A tuple is passed on as positional arguments, and a dict by name, or whole to a stage that
    takes one input. A module that is given twice is trained as one. Params and states are dicts
    by stage name. `to_module()` gives a callable whose `stages` holds each framework's own object.

    Args:
        **stages: The modules in order, each under the name that starts its paths.

    Returns:
        An adapter, whose `stages` holds the adapter of each stage.

    >>> list(chain(double=lambda x: 2 * x, shift=lambda x: x + 1).stages)
    ['double', 'shift']
    """
    if not stages:
        raise ValueError("chain needs at least one stage. Write chain(backbone=a, head=b).")
    adapted, firsts = {}, {}
    for name, stage in stages.items():
        firsts[name] = next(first for first, other in stages.items() if other is stage)
        if isinstance(stage, jax.tree_util.Partial):  # Here its arrays are constants.
            stage = functools.partial(stage.func, *stage.args, **stage.keywords)
        if not name or "/" in name:
            raise ValueError(f"A stage's name is one part of a path, with no '/', got {name!r}.")
        with noted(f"In stage {name!r} of the chain.", Exception):
            adapted[name] = adapt(stage)
    placed = {name: with_calling(stage, place=name) for name, stage in adapted.items()}
    return Chain(placed, firsts, CallConfig())


class Chain(Adapter):
    """What `chain` returns. `firsts` names, for each stage, the first that is the same module."""

    def __init__(
        self, stages: dict[str, Adapter], firsts: dict[str, str], calling: CallConfig
    ) -> None:
        self.stages, self._firsts, self._calling = stages, firsts, calling

    def __repr__(self) -> str:
        return f"chain({', '.join(f'{name}={stage!r}' for name, stage in self.stages.items())})"

    def init(self, rng: jax.Array) -> Call:
        return self._through(lambda n, _: self.stages[n].init(named_key(rng, self._firsts[n])))

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        def one(name: str, latest: States) -> Call:
            mode = not self._calling.in_inference(name) and training
            return self.stages[name].apply(*_of(name, params, latest), mode, named_key(rng, name))

        return self._through(one, states)

    def to_module(self, params: Params, states: States) -> "BoundChain":
        return BoundChain(self, params, states)

    def initial_weights(self) -> Weights | None:
        known = {name: own for name, s in self.stages.items() if (own := s.initial_weights())}
        return _by_stage(known) if len(known) == len(self.stages) else None

    def input_signature(self) -> inspect.Signature | None:
        first, *others = (stage.input_signature() for stage in self.stages.values())
        if not any(map(label_input, others)) or (first and "y_true" in first.parameters):
            return first
        own = first.parameters.values() if first else [_P("inputs", _P.VAR_POSITIONAL)]
        labels = _P("y_true", _P.KEYWORD_ONLY, default=None)
        return inspect.Signature(sorted([labels, *own], key=lambda p: p.kind))

    def layer_path(self, state_path: str) -> str:
        name, _, rest = state_path.partition("/")
        return join(name, self.stages[name].layer_path(rest))

    def layer_outputs(self, params: Params, states: States) -> Callable[..., contract.LayerOutputs]:
        def call(*args: PyTree, **kwargs: PyTree) -> contract.LayerOutputs:
            outputs = {}

            def run(name: str, /, *args: PyTree, **kwargs: PyTree) -> OutputStates:
                stage, weights = self.stages[name], _of(name, params, states)
                outputs.update(_joined({name: stage.layer_outputs(*weights)(*args, **kwargs)}))
                out = stage.apply(*weights, False, jax.random.key(0))(*args, **kwargs)
                outputs[name] = out.preds
                return out

            self._through(lambda name, _: functools.partial(run, name))(*args, **kwargs)
            return outputs

        return call

    def _starting_from(self, params: Params, states: States) -> Adapter:
        for what, given in (("params", params), ("states", states)):
            if given is not None and not isinstance(given, Mapping):
                raise TypeError(
                    f"The {what} of a chain are a dict by stage name, got {type(given).__name__}. "
                    f"The stages are: {listing(self.stages)}."
                )
            for name in (name for name in given or () if name not in self.stages):
                problem = f"The given {what} have the key {name!r}, which is no stage of the chain"
                raise not_among(name, self.stages, "The stages are", problem)
        stages = dict(self.stages)
        for name, stage in self.stages.items():
            if any(part is not None for part in _of(name, params, states)):
                stages[name] = starting_from(stage, *_of(name, params, states))
        return Chain(stages, self._firsts, self._calling)

    def _get_calling(self) -> CallConfig:
        return self._calling

    def _with_calling(self, **changes: Any) -> Adapter:
        if changes.get("method") is not None:
            raise TypeError(
                f"method={changes['method']!r} was given, but a chain has no methods. Make a bound "
                "method the stage, as in chain(body=net.encode, ...), or wrap one of "
                "model.to_module().stages in a Model of its own."
            )
        calling = dataclasses.replace(self._calling, **changes)
        shared = {field: value for field, value in changes.items() if field in _FOR_ALL_STAGES}
        constants = {field: changes[field] for field in changes.keys() & {"args", "keywords"}}
        stages: dict[str, Adapter] = {}
        for name, stage in self.stages.items():
            own = shared if stages else shared | constants
            stages[name] = with_calling(stage, **own, place=join(calling.place, name))
        return Chain(stages, self._firsts, calling)

    def _origins(self, params: Params) -> dict[str, WeightOrigin]:
        found: dict[str, WeightOrigin] = {}
        for name, stage in self.stages.items():
            own, first = (params or {}).get(name), self._firsts[name]
            origins = stage._info().origins(own)
            for path in by_path(own):
                if first != name and _same_shapes(own, params[first]):
                    found[join(name, path)] = found[join(first, path)]
                else:
                    found[join(name, path)] = origins.get(path) or WeightOrigin(object())
            found = _joined({name: origins}) | found
        return found

    def _with_added_params(
        self, params: Params, rng: jax.Array, run: Callable[[Params], Any]
    ) -> Params:
        def one(name: str) -> Params:
            stage, key = self.stages[name], named_key(rng, self._firsts[name])
            return stage._with_added_params(params[name], key, lambda p: run(params | {name: p}))

        return params and {name: one(name) for name in params}

    def _info(self) -> ModuleInfo:
        """The first stage's inputs and the last one's outputs. Compiled options are left out."""
        each = {name: stage._info() for name, stage in self.stages.items()}
        first, last = (list(each.values())[end] for end in (0, -1))

        def merged(get: Callable[[ModuleInfo, PyTree], Any], weights: PyTree = None) -> dict:
            return _joined({n: get(info, (weights or {}).get(n)) for n, info in each.items()})

        def is_overwritten(path: str) -> bool:
            name, _, rest = path.partition("/")
            return name in each and each[name].is_overwritten(rest)

        return ModuleInfo(
            known_weights=lambda: _by_stage({n: i.known_weights() for n, i in each.items()}),
            origins=self._origins,
            frozen=lambda params: set(merged(lambda i, p: dict.fromkeys(i.frozen(p)), params)),
            frozen_alone=frozenset(merged(lambda i, _: dict.fromkeys(i.frozen_alone))),
            unsaved=frozenset(merged(lambda i, _: dict.fromkeys(i.unsaved))),
            ignore_label=last.ignore_label,
            pad_token=first.pad_token,
            index_limits=first.index_limits,
            missing_in_version1=tuple(merged(lambda i, _: dict.fromkeys(i.missing_in_version1))),
            added_names=tuple(name for info in each.values() for name in info.added_names),
            added_settings=functools.partial(merged, lambda i, own: i.added_settings(own)),
            annotations=functools.partial(merged, lambda i, own: i.annotations(own)),
            constraints=merged(lambda i, _: i.constraints),
            is_overwritten=is_overwritten,
            inputs=first.inputs,
            output_names=last.output_names,
            describes_outputs=last.describes_outputs,
            batch_axes=first.batch_axes,
        )

    def _refrozen(self, params: Params, states: States) -> contract.Refrozen:
        each = {n: s._refrozen(*_of(n, params, states)) for n, s in self.stages.items()}
        if all(each[name][0] is stage for name, stage in self.stages.items()):
            return self, params, states
        other = Chain({name: new[0] for name, new in each.items()}, self._firsts, self._calling)
        return other, *_by_stage({name: new[1:] for name, new in each.items()})

    def _shared_states(self, name: str, new: States, states: States) -> dict[str, States]:
        """A stage's new states, shared with the stages of its module whose states were equal."""
        old, changed = states.get(name), {name: new}
        twins = (n for n in states if n != name and self._firsts[n] == self._firsts[name])
        for other in twins:
            if _same_shapes(old, theirs := states[other]):
                equal = jax.tree.leaves(jax.tree.map(lambda a, b: (a == b).all(), old, theirs))
                changed[other] = select(jnp.array(equal, bool).all(), new, theirs)
        return changed

    def _through(self, call_of: Callable[[str, States], Call], states: States = None) -> Call:
        """Call each stage on the last one's output, through `call_of(name, latest_states)`."""

        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            x, y, latest = None, kwargs.get("y_true"), dict(states or {})
            params: dict[str, Params] = {}
            for name, stage in self.stages.items():
                signature = stage.input_signature()
                if not params and self.input_signature() != signature:
                    kwargs.pop("y_true", None)  # Those were for a later stage.
                with noted(f"In stage {name!r} of the chain.", Exception):
                    f = call_of(name, latest)
                    out = call_with(f, signature, x, y) if params else f(*args, **kwargs)
                x, params[name] = out.preds, out.params
                latest |= self._shared_states(name, out.states, latest)
            return OutputStates(x, *_by_stage({n: (params[n], latest[n]) for n in params}))

        return call


class BoundChain(contract.BoundModule):
    """A chain with its weights: call it on inputs, wrap it in a new `Model`, or take it apart."""

    adapter: Chain

    @property
    def stages(self) -> dict[str, Any]:
        """Each stage as its framework's own object, by name."""
        stages, weights = self.adapter.stages, (self.params, self.states)
        return {name: stage.to_module(*_of(name, *weights)) for name, stage in stages.items()}


def _joined(by_stage: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """What each stage has by path, under paths that start with the stage's name."""
    return {join(name, path): v for name, own in by_stage.items() for path, v in own.items()}


def _of(name: str, params: Params, states: States) -> Weights:
    return (params or {}).get(name), (states or {}).get(name)


def _same_shapes(a: PyTree, b: PyTree) -> bool:
    return jax.tree.flatten(shapes_of(a)) == jax.tree.flatten(shapes_of(b))


def _by_stage(weights: dict[str, Weights]) -> Weights:
    parts = ({name: pair[place] for name, pair in weights.items()} for place in (0, 1))
    params, states = (p if any(own is not None for own in p.values()) else None for p in parts)
    return params, states
