"""The adapter for a `torch.nn.Module`."""

import collections
import copy
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.utils.weak import WeakIdKeyDictionary

from adapters._core import trees
from adapters._core.added import pass_on
from adapters._core.batch import LABEL_KEYS, Batch, count_rows
from adapters._core.call_config import Flags, Labels, Modes
from adapters._core.compat import cached_property
from adapters._core.contract import ModuleInfo, OutputStates, Refrozen, WeightOrigin
from adapters._core.errors import listing, suggestion
from adapters._core.injection import Request
from adapters._core.outputs import LOSS, Outputs
from adapters._core.paths import all_nearby, by_path, join, replace_by_path
from adapters._core.registry import loaded_type
from adapters._core.trees import Params, PyTree, States, is_array, is_float
from adapters.backends._base import Backend
from adapters.backends._layers import mode_arguments, nested
from adapters.backends.torch import private_api, tensors
from adapters.backends.torch.export import Call, Exported, Layouts
from adapters.backends.torch.loss_ops import own_loss
from adapters.backends.torch.tensors import copy_with, layers_of, torch_dtype, weights_of

_IDENTITIES = WeakIdKeyDictionary()
"""For each weight of a user's module, an object that stands for it without keeping it alive."""

_IGNORED = -100  # The label that every Transformers model leaves out of its loss.
_LABELS = "1/labels"  # The path of that keyword in `(args, kwargs)`.
_UNSET = -77  # No buffer holds this throughout.


class TorchAdapter(Backend):
    """`params` holds the parameters and `states` the buffers, as dicts within dicts."""

    _offered = ("training", "initializing")
    _holds_weights = False

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(f"module {type(module).__name__!r}")
        self._title = f"Module {type(module).__name__!r}"
        self._require_plain(module)
        params, buffers = weights_of(module)
        empty = {id(tensor): _emptied(tensor) for tensor in (*params.values(), *buffers.values())}
        self._module, held = copy_with(module, empty)
        weights = set(map(id, empty.values()))
        self._constants = [tensor for tensor in held if id(tensor) not in weights]
        if unknown := [path for path in _unsaved(self._module) if buffers[path].is_meta]:
            buffers |= _computed_buffers(self._module, unknown)
        self._weights = _as_tree(params), _as_tree(buffers)
        for tensor in (*params.values(), *buffers.values()):
            _IDENTITIES.setdefault(tensor, object())
        names = weights_of(module, every_name=True)[0].items()
        self._weight_origins = {path: WeightOrigin(_IDENTITIES[t]) for path, t in names}
        self._originals = {path: weakref.ref(tensor) for path, tensor in params.items()}
        self._frozen = frozenset(path for path, t in params.items() if not t.requires_grad)
        # Copies of this adapter share these two.
        self._exports: dict[Hashable, list[tuple[list[Any], Exported]]] = {}
        self._index_limits: dict[str | None, dict[str, int]] = collections.defaultdict(dict)

    def to_module(self, params: Params, states: States) -> torch.nn.Module:
        own, arrays = weights_of(self._module), self._arrays(params, states)
        made = [
            {path: tensors.to_torch(a).to(_dtype_for(a, part[path])) for path, a in given.items()}
            for part, given in zip(own, arrays, strict=True)
        ]
        # PyTorch multiplies no matrices of two dtypes, so if LoRA has widened some, all follow.
        wider = {t.dtype for path, t in made[0].items() if t.itemsize > own[0][path].itemsize}
        new = {id(own[1][path]): tensor for path, tensor in made[1].items()}
        for path, tensor in made[0].items():
            tensor = tensor.to(*wider) if wider and tensor.is_floating_point() else tensor
            new[id(own[0][path])] = torch.nn.Parameter(tensor, path not in self._frozen)
        return copy_with(self._module, new)[0].eval()

    def input_signature(self) -> inspect.Signature:
        signature = super().input_signature()
        if not self._takes_labels:
            return signature
        each = signature.parameters.values()
        marked = [p.replace(annotation=Labels) if p.name == "labels" else p for p in each]
        return signature.replace(parameters=marked)

    @property
    def _takes_labels(self) -> bool:
        return self._has_transformer and "labels" in self._injector.named

    @cached_property
    def _has_transformer(self) -> bool:
        return any(map(_is_transformer, self._module.modules()))

    @cached_property
    def _pad_token(self) -> int | None:
        configs: Any = (layer.config for layer in filter(_is_transformer, self._module.modules()))
        token = getattr(next(configs, None), "pad_token_id", None)
        return token if isinstance(token, int) and token >= 0 else None

    @cached_property
    def _unsaved(self) -> frozenset[str]:
        """A file need not have these, unless we lack their values."""
        states = by_path((self.initial_weights() or (None, None))[1])
        return frozenset(p for p in _unsaved(self._module) if not trees.is_abstract(states[p]))

    def _forward(self) -> Callable[..., Any]:
        return super()._forward() if self._calling.method else self._module.forward

    def _info(self) -> ModuleInfo:
        info = super()._info()
        return info.replace(
            frozen=lambda params: set(self._frozen),
            frozen_alone=self._frozen,
            needs_init=False,
            unsaved=self._unsaved,
            ignore_label=_IGNORED if self._takes_labels else None,
            pad_token=self._pad_token,
            index_limits=self._index_limits[self._calling.method],
        )

    def _refrozen(self, params: Params, states: States) -> Refrozen:
        alive = {path: t for path, ref in self._originals.items() if (t := ref()) is not None}
        frozen = self._frozen - alive.keys() | {p for p, t in alive.items() if not t.requires_grad}
        if frozen == self._frozen:
            return self, params, states
        other = copy.copy(self)
        other._frozen = frozen  # noqa: SLF001
        return other, params, states

    def _apply_to_any_rows(self, params: Params, states: States, request: Request) -> OutputStates:
        return self._apply(params, states, request)  # A buffer never changes its shape.

    def _apply(self, params: Params, states: States, request: Request) -> OutputStates:
        weights, (bound, inputs) = self._arrays(params, states), self._arguments(params, request)
        modes, record = self._modes(request.training, params, request.held), request.record
        layouts = self._layouts(weights, inputs)
        graph, nodes = self._exported(bound, inputs, layouts, modes, record is not None)
        arrays = [*weights[0].values(), *weights[1].values(), *inputs.values()]
        values = graph.run(list(map(jnp.asarray, arrays)), trees.named_key(request.rng, "/"))
        preds, buffers, added, layers = jax.tree.map(values.__getitem__, nodes)
        given = dict(zip(inputs, graph.inputs[len(arrays) - len(inputs) :], strict=True))
        self._require_read(request, {path for path, node in given.items() if node in graph.live})
        for node, limit in graph.index_limits(self._title, values).items():
            found = (path for path in given if given[path] is node)
            self._index_limits[self._calling.method] |= dict.fromkeys(found, limit)
        if isinstance(preds, Outputs) and getattr(preds.get(LOSS), "ndim", None) == 0:
            rows = count_rows(Batch(list(inputs.values())))
            preds.own_loss = own_loss(graph, values, nodes.preds[LOSS], given.get(_LABELS), rows)
        pass_on(added)
        if record:
            for numbered, output in layers.items():
                record(numbered.partition(" ")[2], output)
        new = trees.cast_like(replace_by_path(states, buffers), states)
        return OutputStates(preds, params, new)

    def _arrays(self, params: Params, states: States) -> list[dict[str, Any]]:
        """The params and the states by path, in PyTorch's order."""
        found = [by_path(params), by_path(states)]
        for what, given, own in zip(("params", "states"), found, self._slots, strict=True):
            trees.require_fit(what, given, own)
        return [
            {path: given[path] for path in own}
            for given, own in zip(found, self._slots, strict=True)
        ]

    @cached_property
    def _slots(self) -> tuple[dict[str, torch.Tensor], ...]:
        return weights_of(self._module)

    def _other_modes(self, modes: Modes) -> dict[str, bool]:
        """The layers that differ from what `module.train(mode)` gives them.

        A part that does not train keeps an `eval()`, unless the whole module came in that mode, as
        pretrained ones do, and some of it trains.
        """
        others, seen = {}, self._calling.seen
        is_fixed = all_nearby({path: path in self._frozen for path in self._slots[0]})
        keeps = self._module.training or modes.of("") is None
        for path, layer in layers_of(self._module):
            seen.note(layer, type(layer).forward)
            if (mode := modes.of(path)) is None or (mode and is_fixed(path)):
                mode = layer.training or not keeps
            if mode != modes.training:
                others[path] = mode
        # Dropout layers follow `train()`, so there is no need to try other flags for the mode.
        seen.takes_mode |= seen.has_dropout or self._has_transformer
        return others

    def _arguments(self, params: Params, request: Request) -> tuple[PyTree, dict[str, Any]]:
        """The `(args, kwargs)` of a call, and the arrays in them by path."""
        offer = {"training": request.training, "initializing": request.initializing}
        bound = jax.tree.map(_from_torch, self._injector.bind(request.args, request.kwargs, offer))
        inputs = {path: leaf for path, leaf in by_path(bound).items() if is_array(leaf)}
        dtypes = {weight.dtype for weight in jax.tree.leaves(params) if is_float(weight)}
        if len(dtypes) == 1:  # PyTorch promotes no input to a layer's dtype, and data is float32.
            floats = (path for path, array in inputs.items() if is_float(array) and path != _LABELS)
            inputs |= {path: inputs[path].astype(*dtypes) for path in floats}
        return bound, inputs

    def _layouts(self, weights: list[dict[str, Any]], inputs: dict[str, Any]) -> Layouts:
        params, buffers = (
            [(tuple(a.shape), _dtype_for(a, own[path])) for path, a in part.items()]
            for part, own in zip(weights, self._slots, strict=True)
        )
        wide = any(dtype == torch.float64 for _, dtype in params)
        return params, buffers, [(a.shape, _input_dtype(a, p, wide)) for p, a in inputs.items()]

    def _exported(
        self, bound: PyTree, paths: Collection[str], layouts: Layouts, modes: Modes, records: bool
    ) -> Exported:
        """An export that holds for these arguments, which have tensors at the `paths`."""
        calling, others = self._calling, self._other_modes(modes)
        shapes, dtypes = zip(*itertools.chain(*layouts), strict=True) if any(layouts) else ((), ())
        how = calling.method, *calling.inject.items(), records, modes.training, *others.items()
        key = how, calling.allow, jax.tree.structure(bound), dtypes, *map(len, shapes)
        constants = [leaf for path, leaf in by_path(bound).items() if path not in paths]
        for its_constants, exported in (known := self._exports.setdefault(key, [])):
            if its_constants == constants and exported.graph.fits(shapes):
                return exported

        def prepare(module: torch.nn.Module, layers: dict[str, Any]) -> Callable[..., Any]:
            def forward(given: Sequence[torch.Tensor]) -> Any:
                args, kwargs = replace_by_path(bound, dict(zip(paths, given, strict=True)))
                return self._method_of(module)(*args, **kwargs)

            _set_up(module, modes, others, layers if records else None)
            return forward

        call = Call(self._title, self._module, self._constants, _IDENTITIES, prepare, layouts)
        # For a later shape, a loader's thread may be running, whose draws would pass for ours.
        exported = call.export(checks_python=not known and "lost_state" not in calling.allow)
        known.append((constants, exported))
        is_symbolic = not all(isinstance(size, int) for size in itertools.chain(*shapes))
        if is_symbolic and not exported.graph.fits(shapes):
            raise ValueError(f"{self._title} does not run alike for every size of its inputs.")
        return exported

    def _require_read(self, request: Request, read: set[str]) -> None:
        """`**kwargs` takes any name, so a misspelt one would pass without a sign."""
        # A tokenizer gives these also for a model that has no use for them.
        for name in request.kwargs.keys() - {*self._injector.named, *LABEL_KEYS, "token_type_ids"}:
            if (paths := by_path(request.kwargs[name], f"1/{name}")) and read.isdisjoint(paths):
                names = self._injector.named
                raise ValueError(
                    f"x has the key {name!r}, which {self._label} takes only through **kwargs, "
                    f"and never reads.{suggestion(name, names)} Its inputs are: {listing(names)}. "
                    "Rename or remove that key, or name it as y= or sample_weight=."
                )

    def _require_plain(self, module: torch.nn.Module) -> None:
        weights = [*module.parameters(), *module.buffers()]
        if any(
            isinstance(layer, loaded_type("torch.jit.ScriptModule") or ())
            for layer in module.modules()
        ):
            problem = "is or holds TorchScript. Pass the module that it was made from."
        elif any(map(torch.nn.parameter.is_lazy, weights)):
            problem = "has lazy layers with no weights yet. Call it once in PyTorch first."
        elif any(map(private_api.has_backward_hooks, [*module.modules(), *weights])):
            problem = "has backward hooks, which JAX would not run. Remove them."
        elif any(t.layout != torch.strided or t.is_quantized for t in weights):
            problem = "has sparse or quantized weights. Load it with plain ones."
        else:
            return
        raise ValueError(f"{self._title} {problem}")


def _set_up(
    module: torch.nn.Module,
    modes: Modes,
    others: Mapping[str, bool],
    outputs: dict[str, Any] | None,
) -> None:
    """Give our copy of a module its modes, and have it put its layers' `outputs` in a dict."""
    module.train(modes.training)
    layers = layers_of(module)
    identities = {id(layer) for _, layer in layers}
    for path, layer in layers:
        layer.training = others.get(path, layer.training)
        if (mode := modes.of(path)) is not None:
            own = {n: v for n, v in vars(layer).items() if n not in tensors.INTERNALS}
            Flags(modes.calling, mode, identities).set(layer, own)
        if path and (flags := mode_arguments(modes, path, layer, type(layer).forward)):
            fill = functools.partial(flags.fill, layer.forward)
            layer.register_forward_pre_hook(lambda _, *given, f=fill: f(*given), with_kwargs=True)
        if _is_transformer(layer) and getattr(layer.config, "use_cache", False):
            layer.config.use_cache = False
        if path and outputs is not None:
            # JAX sorts the keys of a dict, and these are to stay in the order of the calls.
            layer.register_forward_hook(functools.partial(_note, outputs, path))


def _note(outputs: dict[str, Any], path: str, layer: Any, inputs: Any, output: Any) -> None:
    outputs[f"{len(outputs):09} {path}"] = output


def _is_transformer(layer: Any) -> bool:
    return isinstance(layer, loaded_type("transformers.modeling_utils.PreTrainedModel") or ())


def _as_tree(weights: Mapping[str, torch.Tensor]) -> PyTree:
    return nested({tuple(path.split("/")): tensors.to_jax(t) for path, t in weights.items()})


def _emptied(tensor: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    is_param = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(empty, tensor.requires_grad) if is_param else empty


def _unsaved(module: torch.nn.Module) -> set[str]:
    """The paths of the buffers that PyTorch leaves out of a module's files."""
    return weights_of(module)[1].keys() - map(tensors.path_of, module.state_dict())


def _computed_buffers(module: torch.nn.Module, paths: Collection[str]) -> dict[str, Any]:
    """Those of these buffers that a Transformers model can compute, with its params on meta."""
    own, holders = weights_of(module)[1], {path.rpartition("/")[0] for path in paths}
    with torch.device("cpu"):
        unset = {path: torch.full(own[path].shape, _UNSET).to(own[path].dtype) for path in paths}
        filled, _ = copy_with(module, {id(own[path]): unset[path].clone() for path in paths})
        for place, model in layers_of(filled):
            for path, layer in layers_of(model) if _is_transformer(model) else ():
                if join(place, path) in holders:
                    private_api.reset_buffers(model, layer)
    made = weights_of(filled)[1]
    return {path: made[path] for path in paths if not torch.equal(made[path], unset[path])}


def _from_torch(leaf: Any) -> Any:
    return tensors.to_numpy(leaf) if isinstance(leaf, torch.Tensor) else leaf


def _dtype_for(array: Any, own: torch.Tensor) -> torch.dtype:
    """The dtype of a weight in PyTorch, which may have 64 bits where JAX has 32."""
    return own.dtype if tensors.jax_dtype(own.dtype) == array.dtype else torch_dtype(array.dtype)


def _input_dtype(array: Any, path: str, wide: bool) -> torch.dtype:
    """Whole numbers are as a rule indices, for which PyTorch wants 64 bits. Bytes are pixels."""
    if jnp.issubdtype(array.dtype, jnp.integer) and (array.dtype != "uint8" or path == _LABELS):
        return torch.int64
    return torch.float64 if wide and is_float(array) else torch_dtype(array.dtype)
