"""The contract between a model framework and the trainer."""

import collections
import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import field
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import PartitionSpec

from adapters._core.call_config import CallConfig
from adapters._core.foreign import ForeignFiles, LinkedModule
from adapters._core.trees import Params, Preds, PyTree, Shapes, States, is_array

Options: TypeAlias = dict[str, Any]
"""The arguments of `Model` that its steps are made from, by name."""


@dataclasses.dataclass(frozen=True)
class ModuleInfo:
    """What a module declares beyond its forward pass. Paths are those of its params or outputs.

    Attributes:
        known_weights: Gives the params and states that it has without data, as arrays or shapes.
        origins: Gives the origin of each param that has one. A shared weight has several paths.
        frozen: Gives the paths of the params and states that the module itself has frozen.
        frozen_alone: Those of the params whose layers go on changing their states.
        needs_init: Whether to call it on a batch to build it, even if it has its weights.
        unsaved: The paths of the states that its framework's files leave out.
        ignore_label: The label that its own loss leaves out.
        pad_token: The token with which its `input_ids` are padded.
        index_limits: For inputs that number the rows of a table, how many rows that has. Their
            paths are those in the `(args, kwargs)` of a call, and traces fill them in.
        losses_get_module: Whether a loss that asks for `module` gets the framework's own object.
        missing_in_version1: The paths of the weights that saves of format version 1 left out.
        added_names: The names under which a wrapper adds params to a weight.
        added_settings: Gives the settings of each such wrapper, by its place in the params.
        compiled: The "loss", "loss_weights", "metrics" and "optimizer" that it brings along.
        read: Translates options into ours, reading the `inherited` ones as its framework would.
        inputs: The shapes of one row of its inputs, if it knows them without data.
        constraints: For some paths, a function that the weight goes through after each update.
        is_overwritten: Whether a param or a state, such as an fp8 scale, is replaced by its
            gradient.
        output_names: For outputs that have only a position, the name of the layer behind each.
        describes_outputs: Whether its outputs come with masks.
        skipped: For a step of "train", "test" or "predict", the module's own methods that its
            framework would call, and that we cannot.
        link: Takes what the user wrapped, and gives it as a `LinkedModule` if it is to train in
            place.
        build: Gives that module the weights that we have made for it.
        files: The framework's own files, if they can hold the module.
        annotations: Takes its params or states, and gives their partition specs by path.
        batch_axes: Gives the axes of a mesh over which a batch is to be split, if it knows.
    """

    known_weights: Callable[[], "Weights"] = lambda: (None, None)
    origins: Callable[[Params], dict[str, "WeightOrigin"]] = lambda params: {}
    frozen: Callable[[Params], set[str]] = lambda params: set()
    frozen_alone: frozenset[str] = frozenset()
    needs_init: bool = True
    unsaved: frozenset[str] = frozenset()
    ignore_label: int | None = None
    pad_token: int | None = None
    index_limits: Mapping[str, int] = field(default_factory=dict)
    losses_get_module: bool = False
    missing_in_version1: tuple[str, ...] = ()
    added_names: tuple[str, ...] = ()
    added_settings: Callable[[Params], dict[str, dict[str, float]]] = lambda params: {}
    compiled: Options = field(default_factory=dict)
    read: Callable[[Options, Collection[str]], Options] = lambda options, inherited: options
    inputs: Shapes = None
    constraints: Mapping[str, Callable[[jax.Array], jax.Array]] = field(default_factory=dict)
    is_overwritten: Callable[[str], bool] = frozenset[str]().__contains__
    output_names: Mapping[str, str] = field(default_factory=dict)
    describes_outputs: bool = False
    skipped: Callable[[str], list[str]] = lambda kind: []
    link: Callable[[Any], LinkedModule | None] = lambda module: None
    build: Callable[[Any], None] = lambda module: None
    files: ForeignFiles | None = None
    annotations: Callable[[PyTree], dict[str, PartitionSpec]] = lambda weights: {}
    batch_axes: Callable[[], tuple[str, ...]] = tuple

    def replace(self, **changes: Any) -> "ModuleInfo":
        return dataclasses.replace(self, **changes)

    def is_added(self, path: str, paths: Collection[str]) -> bool:
        """Whether a wrapper added the param at `path` to one of the weights at `paths`."""
        weight, _, name = path.rpartition("/")
        return name in self.added_names and weight in paths

    def filled(self, given: Options) -> Options:
        """Replace each option that is None by the compiled one, and name those in "inherited"."""
        inherited = {name for name in self.compiled if given[name] is None}
        if "loss" not in inherited:
            inherited.discard("loss_weights")
        own = {name: self.compiled[name] for name in inherited}
        return given | own | {"inherited": frozenset(inherited)}


class WeightOrigin(NamedTuple):
    """What the user's module holds for one weight, which is compared by identity.

    A variable identifies its weight. A bare array does not, since one array of zeros may start
    many weights. So it comes with its `layer`, its `name` there, and `all` of that layer's arrays.
    """

    weight: object
    layer: object = None
    name: str = ""
    all: Sequence[Any] = ()


def copies(origins: Mapping[str, WeightOrigin]) -> tuple[list[list[str]], list[list[str]]]:
    """The groups of paths that are one weight, and the groups that may be meant as one."""
    by_weight = collections.defaultdict(list)
    for path, origin in origins.items():
        by_weight[id(origin.weight)].append(path)
    tied, doubtful = [], []
    for paths in (paths for paths in by_weight.values() if len(paths) > 1):
        by_layer = collections.defaultdict(list)
        for path in paths:
            _, layer, name, arrays = origins[path]
            # A tree map rebuilds layers, but keeps their arrays. Those may so identify a layer.
            makes_its_own = type(layer).__module__.startswith(("equinox.", "treex."))
            by_arrays = makes_its_own or any(map(_varies, arrays))
            identity = (type(layer), *map(id, arrays)) if by_arrays else id(layer)
            by_layer[identity, name].append(path)
        tied += [group for group in by_layer.values() if len(group) > 1]
        if len(by_layer) > 1 and _varies(origins[paths[0]].weight):
            doubtful.append(paths)
    return tied, doubtful


def _varies(weight: Any) -> bool:
    """Whether an array holds more than one value, as a drawn or a trained one does."""
    if not is_array(weight) or isinstance(weight, jax.core.Tracer) or not weight.size:
        return False
    values = np.asarray(weight)
    return bool((values != values.flat[0]).any())


class OutputStates(NamedTuple):
    """What one call of a module gives.

    Args:
        preds: The module's output, in any structure.
        params: What the optimizer trains, or None if there is none.
        states: All else that a call carries forward, or None if there is none.
    """

    preds: Preds
    params: Params
    states: States


Call: TypeAlias = Callable[..., OutputStates]
"""A module with its weights, mode and key, as a function of its inputs."""
Weights: TypeAlias = tuple[Params, States]
LayerOutputs: TypeAlias = dict[str, PyTree]


class Adapter(ABC):
    """A module from any framework, seen as two pure functions.

    `init` and `apply` are required. The other methods have defaults, and add detail.
    """

    @abstractmethod
    def init(self, rng: jax.Array) -> Call:
        """Return a function of the module's inputs that gives its starting params and states.

        Args:
            rng: A JAX key, typed or raw. A module that already has weights keeps them.
        """

    @abstractmethod
    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        """Return a function of the module's inputs that calls it once.

        Args:
            params: Trainable weights, in the structure that `init` gave.
            states: States; the result has new ones of the same structure and dtypes.
            training: Whether dropout, BatchNorm and the like are in training mode.
            rng: A JAX key, typed or raw.
        """

    def to_module(self, params: Params, states: States) -> Any:
        """Return the framework's own object with these weights; by default, a callable.

        Args:
            params: Trainable weights.
            states: States.
        """
        return BoundModule(self, params, states)

    def initial_weights(self) -> Weights | None:
        """Return `(params, states)` if the module has them without seeing data, else None."""
        return None

    def input_signature(self) -> inspect.Signature | None:
        """Return the module's data arguments, so that a dict of inputs can be bound by name."""
        return None

    def layer_path(self, state_path: str) -> str:
        """Return a state's path as if it stood among the params of its layer, for `freeze`.

        Args:
            state_path: The path of a leaf of `states`.
        """
        return state_path

    def layer_outputs(self, params: Params, states: States) -> Callable[..., LayerOutputs]:
        """Return a function of the inputs that gives each layer's output by path, for `summary`.

        Args:
            params: Trainable weights.
            states: States.
        """
        return lambda *args, **kwargs: {}

    def with_method(self, name: str) -> "Adapter":
        """Return an adapter that calls another method of the module, with the same weights.

        Args:
            name: The name given as `method=`.
        """
        raise TypeError(
            f"method={name!r} was given, but {type(self).__name__} has only one way to call its "
            "module. Leave method out, or give that adapter a with_method(name)."
        )

    def __repr__(self) -> str:
        return type(self).__name__

    # Our own adapters override the rest.

    def _info(self) -> ModuleInfo:
        return ModuleInfo(known_weights=lambda: self.initial_weights() or (None, None))

    def _get_calling(self) -> CallConfig:
        return CallConfig()

    def _with_calling(self, **changes: Any) -> "Adapter | None":
        return None

    def _starting_from(self, params: Params, states: States) -> "Adapter | None":
        return None

    def _with_added_params(
        self, params: Params, rng: jax.Array, run: Callable[[Params], Any]
    ) -> Params:
        """Add to the params those of a wrapper that need a key or a run."""
        return params

    def _refrozen(self, params: Params, states: States) -> "Refrozen":
        """An adapter that follows what the user has since frozen or unfrozen on the module itself.

        The weights come back sorted into its params and states. With no change, it is `self`.
        """
        return self, params, states


Refrozen: TypeAlias = tuple[Adapter, Params, States]


class BoundModule:
    """An adapter with its weights: call it on inputs, or wrap it in a new `Model`."""

    def __init__(self, adapter: Adapter, params: Params, states: States) -> None:
        self.adapter, self.params, self.states = adapter, params, states

    def __call__(
        self, *args: PyTree, training: bool = False, rng: jax.Array | None = None, **kwargs: PyTree
    ) -> Any:
        if rng is None and training:
            raise TypeError("training=True needs a key too: pass rng=jax.random.key(...).")
        rng = jax.random.key(0) if rng is None else rng
        return self.adapter.apply(self.params, self.states, training, rng)(*args, **kwargs).preds
