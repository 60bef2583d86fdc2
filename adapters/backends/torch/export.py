"""One call of a PyTorch module, exported as a function of its weights and inputs."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import threading
import warnings
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import torch
from torch import Tensor

from adapters._core.added import Added, collect
from adapters._core.errors import listing, refuse
from adapters._core.outputs import LOSS, Outputs
from adapters._core.trees import PyTree
from adapters.backends.torch import private_api, watching
from adapters.backends.torch.graph import OPERATIONS, Graph, ancestors
from adapters.backends.torch.refusals import Unsupported, explained
from adapters.backends.torch.tensors import copy_with, weights_of
from adapters.backends.torch.watching import Held

_LOCK = threading.RLock()  # An export changes settings of the whole process.
_HINT = 7  # The size with which to trace an axis that is symbolic in JAX.

Layouts = Sequence[Sequence[tuple[Sequence[Any], torch.dtype]]]
"""The shape and dtype of each param, of each buffer, and of each input."""
Tensors = Sequence[Tensor]


class Results(NamedTuple):
    """What a call gives: its outputs, the buffers by path, what it added, and layers' outputs."""

    preds: PyTree
    buffers: dict[str, Any]
    added: Added
    layers: dict[str, PyTree]


class Exported(NamedTuple):
    """A graph, and the `Results` with the node of the graph in place of each tensor."""

    graph: Graph
    results: Results


class Call(NamedTuple):
    """All that decides an export.

    Attributes:
        module: The module with its weights on the meta device. `constants` are its other tensors.
        originals: The weights of the user's own objects, which our copies must not reach.
        prepare: Sets a copy of the module up, and gives a function of the flat inputs that calls
            it. Layers' outputs go into the dict that it is given.
    """

    label: str
    module: torch.nn.Module
    constants: Tensors
    originals: Container[Tensor]
    prepare: Callable[[torch.nn.Module, dict[str, Any]], Callable[[Tensors], Any]]
    layouts: Layouts

    def export(self, checks_python: bool) -> Exported:
        """With symbolic sizes if the module allows, and else for these shapes alone."""
        with _LOCK, _quiet(), torch.inference_mode(False), torch.device("cpu"):
            exported = None
            with contextlib.suppress(Exception):
                exported, changed = self._trace(symbolic=True)
            if exported is None:
                exported, changed = self._trace(symbolic=False)
            exported.graph.require_known(self.label)
            if changed and checks_python:
                self._require_no_python_state()
        return exported

    def _trace(self, symbolic: bool) -> tuple[Exported, bool]:
        """The export, and whether the call changed anything in Python."""
        found: dict[str, Any] = {}

        def forward(params: Tensors, buffers: Tensors, inputs: Tensors) -> list[Tensor]:
            with self._copy(params, buffers) as (module, call, _):
                before, results = watching.python_state(module), call(inputs)
                found["changed"] = bool(watching.changes(before, watching.python_state(module)))
            self._require_same_buffers(results.buffers, buffers)
            tensors, found["structure"] = jax.tree.flatten(results)
            return tensors

        graph = self._graph(forward, symbolic)
        return Exported(graph, found["structure"].unflatten(graph.outputs)), found["changed"]

    def _require_no_python_state(self) -> None:
        """Call the module twice. A cache is harmless, but a counter or a carried tensor is not."""
        count, lost, kept = len(self.layouts[2]), list[str](), list[str]()

        def forward(params: Tensors, buffers: Tensors, inputs: Tensors) -> list[Tensor]:
            with self._copy(params, buffers) as (module, call, watch):
                states, calls = [watching.python_state(module)], []
                for part in (inputs[:count], inputs[count:]):
                    for own, first in zip(weights_of(module)[1].values(), buffers, strict=True):
                        own.copy_(first)
                    watch.calls, watch.read = [], set()
                    results = call(part)
                    calls.append([*watch.calls])
                    states.append(watching.python_state(module))
            for path in watching.changes(*states[:2]):
                if isinstance(states[1][path], bool) and calls[0] != calls[1]:
                    lost.append(path)
                kept.append(path)
            for path in watching.changes(*states[1:]):
                old, new = (state.get(path) for state in states[1:])
                if not isinstance(new, Held) or (isinstance(old, Held) and old.id in watch.read):
                    lost.append(path)
            return jax.tree.leaves((results.preds, results.added))

        graph = self._graph(forward, symbolic=False, calls=2)
        firsts = graph.inputs[len(graph.inputs) - 2 * count :][:count]
        if watching.RANDOMNESS in lost:
            message = (
                f"{self.label} draws random numbers from Python or NumPy, which would be the same "
                "at every step. Draw them with torch.rand. For a Transformers speech model, load "
                "it with apply_spec_augment=False."
            )
            refuse("lost_state", (), message)
        if paths := lost or (kept if ancestors(graph.outputs).intersection(firsts) else []):
            message = (
                f"{self.label} changes {listing(paths, 4)} from call to call, but its Python code "
                "runs only once. Keep such state in a buffer, with register_buffer."
            )
            refuse("lost_state", (), message)

    @contextlib.contextmanager
    def _copy(self, params: Tensors, buffers: Tensors) -> Iterator[tuple[Any, Any, watching.Watch]]:
        """A copy of the module with these weights, a function that calls it, and its watch."""
        own = [id(tensor) for part in weights_of(self.module) for tensor in part.values()]
        tensors = dict(zip(own, [*params, *(buffer.clone() for buffer in buffers)], strict=True))
        module, _ = copy_with(self.module, {id(t): t for t in self.constants} | tensors)
        watch = watching.Watch(self.constants, self.originals)
        versions = list(map(private_api.version, params))
        layers: dict[str, Any] = {}

        def call(inputs: Tensors) -> Results:
            with collect(convert=torch.as_tensor) as added:
                preds = _as_pytree(forward([tensor.clone() for tensor in inputs]))
            return Results(preds, weights_of(module)[1], added, _as_pytree(layers, drops=True))

        with watch.on():
            forward = self.prepare(module, layers)
            yield module, call, watch
        after = weights_of(module)[0]
        for path, old, version in zip(weights_of(self.module)[0], params, versions, strict=True):
            if private_api.version(old) != version or after.get(path, old) is not old:
                fix = "Register it as a buffer if it is state, or constrain it in the optimizer."
                raise Unsupported(f"changes its parameter {path!r} as it runs", fix)

    def _require_same_buffers(self, after: dict[str, Tensor], before: Tensors) -> None:
        paths = list(weights_of(self.module)[1])
        shapes = {path: tensor.shape for path, tensor in zip(paths, before, strict=True)}
        for path in after.keys() | shapes.keys():
            if path not in after or after[path].shape != shapes.get(path):
                fix = "Register it in __init__, with the shape that it is to have."
                raise Unsupported(f"adds, removes or reshapes its buffer {path!r} as it runs", fix)

    def _graph(self, forward: Callable[..., Any], symbolic: bool, calls: int = 1) -> Graph:
        """Export `forward(params, buffers, inputs)`, with inputs for so many `calls`."""
        params, buffers, inputs = self.layouts
        inputs = [([n if isinstance(n, int) else _HINT for n in shape], d) for shape, d in inputs]
        parts = params, buffers, inputs * calls
        made = iter(private_api.fake_tensors([*itertools.chain(*parts)]))
        arguments = tuple([next(made) for _ in part] for part in parts)
        for tensor in (*arguments[0], *arguments[2]):
            tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())
        # The sides of an image seldom vary, and would make tracing slow.
        shapes = (t.shape if t.ndim < 4 else t.shape[:1] for t in arguments[2])
        axes = [[axis for axis, size in enumerate(shape) if size > 1] for shape in shapes]
        sizes = [dict.fromkeys(own if symbolic else (), torch.export.Dim.AUTO) for own in axes]
        dynamic = [None] * len(params), [None] * len(buffers), sizes
        root = _Root(forward)
        try:
            program = torch.export.export(root, arguments, dynamic_shapes=dynamic, strict=False)
            if not root.failures:
                return Graph(program.run_decompositions(dict(_decompositions())))
        except Exception as error:
            root.failures.append(error)
        finally:
            del root.f  # PyTorch's objects live in cycles, and this leads to the weights.
        raise explained(self.label, root.failures[0], [shape for shape, _ in inputs]) from None


class _Root(torch.nn.Module):
    """What is exported. An error that passed through PyTorch would have it print whole graphs."""

    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__()
        self.f, self.failures = f, _Failures()

    def forward(self, params: Tensors, buffers: Tensors, inputs: Tensors) -> Any:
        try:
            return self.f(params, buffers, inputs)
        except Exception as error:
            self.failures.append(error)
            return []


class _Failures(list[Exception]):
    """An export puts a module's plain lists back as they were."""


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch logs and warns of much that concerns only its own internals."""
    with (
        warnings.catch_warnings(action="ignore", category=FutureWarning),
        contextlib.ExitStack() as stack,
    ):
        for name in private_api.LOGGERS:
            stack.enter_context(mock.patch.object(logging.getLogger(name), "disabled", True))
        yield


_ALSO_DECOMPOSED = """
    grid_sampler_2d reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d col2im
"""


@functools.cache
def _decompositions() -> dict[Any, Any]:
    """How PyTorch is to write each operation that we lack with simpler ones."""
    others = [getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED.split()]
    table = (
        private_api.get_decompositions(others) | torch.export.default_decompositions().materialize()
    )
    return {op: f for op, f in table.items() if not _is_whole(op)}


def _is_whole(operation: Any) -> bool:
    """Some overloads are only other spellings, such as `max(a, b)` and `var(x, unbiased)`."""
    name, overload = private_api.name_of(operation), str(operation).rpartition(".")[2]
    if name in ("var", "std", "var_mean", "std_mean"):
        return overload == "correction"
    return name in OPERATIONS and not (name == "where" or overload == "other")


def _as_pytree(value: Any, drops: bool = False) -> PyTree:
    """Outputs in containers that JAX knows. A class of outputs `drops` what is no tensor."""
    if isinstance(value, Tensor) or value is None:
        return value
    is_record = dataclasses.is_dataclass(value)
    if is_record or isinstance(value, Mapping):
        items = value if isinstance(value, Mapping) else vars(value)
        parts = {name: _as_pytree(part, drops or is_record) for name, part in items.items()}
        if is_record or getattr(parts.get(LOSS), "ndim", None) == 0:
            return Outputs({name: part for name, part in parts.items() if jax.tree.leaves(part)})
        return parts
    if isinstance(value, list | tuple):
        make = getattr(value, "_make", list if isinstance(value, list) else tuple)
        return make(_as_pytree(part, drops) for part in value)
    if isinstance(value, int | float) and not drops:
        return torch.tensor(value)
    if drops:
        return None
    fix = "Return tensors, alone or in tuples, lists, dicts and dataclasses."
    raise Unsupported(f"returns a {type(value).__name__}", fix)
