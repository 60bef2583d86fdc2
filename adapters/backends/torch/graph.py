"""An exported graph, checked against our tables of operations and run as a JAX function."""

import bisect
import contextlib
import functools
import inspect
import itertools
import math
import operator
import re
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from adapters._core.trees import is_array, widen
from adapters._jaxpr.analysis import at_line
from adapters.backends.torch import private_api
from adapters.backends.torch.layer_ops import OPERATIONS
from adapters.backends.torch.refusals import Line, unsupported
from adapters.backends.torch.tensors import jax_dtype, to_numpy

Values = dict[Node, Any]

# These say where and how a result is stored, or only how it is computed.
_NO_EFFECT = (
    *("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"),
    *("half_to_float", "sparse", "sparse_grad", "cudnn_enable", "cudnn_enabled"),
)
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "sym_max": jax.core.max_dim,
    "sym_min": jax.core.min_dim,
    "sym_float": lambda size: size * 1.0,
    "sym_int": int,
    "sym_sum": sum,
}
VIEWS = ("view", "clone", "alias", "_to_copy", "unsqueeze", "squeeze", "permute")
_COTANGENT, _WITH_GRADIENTS = "adapters::cotangent", "adapters::with_gradients"
_OVERLOAD = type(torch.ops.aten.add.Tensor)


def name_of(node: Node) -> str:
    return private_api.name_of(node.target) if node.op == "call_function" else ""


def _line(node: Node) -> Line | None:
    frames = re.findall(
        r'File "(.*)", line (\d+), in .*\n +(.*)', node.meta.get("stack_trace") or ""
    )
    return Line.last_of([Line(file, int(number), code) for file, number, code in frames])


def _any_size(size: Any, least: int, from_below: bool) -> Any:
    if isinstance(size, int):
        return sympy.Integer(size)

    def is_bound(number: int) -> bool:
        with contextlib.suppress(jax.errors.InconclusiveDimensionOperation):
            return bool(size <= number)
        return False

    more = sympy.Symbol(str(size), integer=True, nonnegative=True)
    return least + more if from_below else bisect.bisect(range(2**31), False, key=is_bound) - more


def _counts_from_0(*limits: Any) -> bool:
    return len(limits) == 1 or (limits[0] == 0 and limits[2:] in ((), (1,)))


def ancestors(nodes: Iterable[Any], among: Container[Node] | None = None) -> set[Node]:
    """These nodes and all that they are computed from, as far as those are `among` some."""
    found: set[Node] = set()
    waiting = [node for node in nodes if isinstance(node, Node)]
    while waiting:
        if (node := waiting.pop()) not in found and (among is None or node in among):
            found.add(node)
            waiting += node.all_input_nodes
    return found


class _Step(NamedTuple):
    """A node as a call of one of our functions. `lacks` says why it cannot be, if so."""

    f: Any
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = {}  # noqa: RUF012
    lacks: str = ""


@functools.cache
def _parameters(f: Callable[..., Any]) -> tuple[float, frozenset[str]]:
    """How many arguments a function takes by position, and the names of all."""
    kinds = {name: p.kind.name for name, p in inspect.signature(f).parameters.items()}
    count = sum(kind != "KEYWORD_ONLY" for kind in kinds.values())
    return math.inf if "VAR_POSITIONAL" in kinds.values() else count, frozenset(kinds)


def _step(node: Node) -> _Step:
    name = name_of(node)
    if not isinstance(node.target, _OVERLOAD):
        is_python = getattr(node.target, "__module__", "") in ("_operator", "math", "builtins")
        f = node.target if is_python else _ON_SIZES.get(name)
        return _Step(f, node.args, lacks="" if f else name)
    if (f := OPERATIONS.get(name)) is None:
        return _Step(None, lacks="" if name in (_COTANGENT, _WITH_GRADIENTS) else name)
    (room, named), args, kwargs = _parameters(f), list[Any](), {}
    for place, formal in enumerate(private_api.arguments_of(node.target)):
        default = formal.default_value
        value = (
            node.args[place] if place < len(node.args) else node.kwargs.get(formal.name, default)
        )
        if formal.name in _NO_EFFECT and not (name == "view" and formal.name == "dtype"):
            continue
        if formal.kwarg_only and formal.name in named:
            kwargs[formal.name] = value
        elif not formal.kwarg_only and len(args) < room:
            args.append(value)
        elif isinstance(value, Node) or value != default:
            return _Step(None, lacks=f"{name} with {formal.name}=")
    kwargs |= dict.fromkeys(named & {"rng"})
    if "dtype" in named:
        kwargs["dtype"] = jax_dtype(node.meta["val"].dtype)
    return _Step(f, args, kwargs)


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) and name_of(node) not in VIEWS


def _keeps_layout(node: Node) -> bool:
    if not _is_pointwise(node):
        return bool(re.search("pool|batch_norm|group_norm|getitem", name_of(node)))
    return {getattr(one.meta["val"], "ndim", 0) for one in node.all_input_nodes} - {0} == {4}


def _with_channels_last(f: Callable[..., Any]) -> Callable[..., Any]:
    def moved(*args: Any, **kwargs: Any) -> Any:
        given = [jnp.moveaxis(a, 1, -1) if getattr(a, "ndim", 0) else a for a in args]
        return jnp.moveaxis(f(*given, **kwargs), -1, 1)

    return moved


def _typed(result: Any, traced: Any) -> Any:
    """A result, in the dtypes that PyTorch gives it."""
    if isinstance(result, list | tuple):
        return list(map(_typed, result, traced))
    if result is None or not isinstance(traced, torch.Tensor):
        return result
    dtype = jax_dtype(traced.dtype)
    if is_array(result) and result.dtype == dtype and not getattr(result, "weak_type", False):
        return result
    return jax.lax.convert_element_type(result, dtype)


class Graph:
    """A program from `torch.export`, whose inputs and outputs are flat lists of tensors.

    Attributes:
        inputs: The node of each input; `outputs`, of each output.
        live: The nodes that the outputs are computed from.
        steps: How each operation among those is called, in order.
    """

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        nodes, specs = list(program.graph.nodes), program.graph_signature.input_specs
        held = {n: spec.target for n, spec in zip(nodes, specs, strict=False) if spec.target}
        self.inputs = [node for node in nodes[: len(specs)] if node not in held]
        self.outputs = list(nodes[-1].args[0])
        self.live = ancestors(self.outputs)
        self._constants = {n: program.constants[held[n]] for n in held if n in self.live}
        calls = [node for node in nodes if node in self.live and node.op == "call_function"]
        self.steps = {node: _step(node) for node in calls}
        self._lines = {node: _line(node) for node in calls}
        self._conditions = private_api.conditions([node.meta["val"] for node in self.inputs])

        draws = [node for node, step in self.steps.items() if "rng" in step.kwargs]
        self._draws = {node: number for number, node in enumerate(draws)}
        self._images: set[Node] = set()  # Those that lie in memory with their channels last.
        for node in calls:
            follows = _keeps_layout(node) and not self._images.isdisjoint(node.all_input_nodes)
            if follows or name_of(node) == "convolution":
                self._images.add(node)
        # The backward passes of custom functions lie in the graph, and run only when asked for.
        self._backward: dict[Node, None] = {}
        for node in calls:
            reads = not self._backward.keys().isdisjoint(node.all_input_nodes)
            if name_of(node) == _COTANGENT or (reads and name_of(node) != _WITH_GRADIENTS):
                self._backward[node] = None

    def require_known(self, label: str) -> None:
        """Raise unless JAX can run all of it."""
        for node in self.steps:
            tensors = [t for t in jax.tree.leaves(node.meta.get("val")) if torch.is_tensor(t)]
            if any(private_api.sizes_from_values(tensor.shape) for tensor in tensors):
                raise unsupported(
                    label, "makes a tensor whose shape depends on values", _line(node)
                )
        lacking = {step.lacks: _line(node) for node, step in self.steps.items() if step.lacks}
        if lines := [f"\n  {name}{f', at {at}' if at else ''}" for name, at in lacking.items()]:
            raise ValueError(
                f"{label} uses operations that have no translation to JAX. Write these lines with "
                f"other operations:{''.join(lines)}"
            )
        if not self._backward.keys().isdisjoint(self.outputs):
            raise unsupported(label, "has an autograd.Function whose backward changes a buffer")
        if any(tensor.is_meta for tensor in self._constants.values()):
            raise ValueError(
                f"{label} reads a tensor on the meta device that is neither a parameter nor a "
                "buffer, so nothing can load it. Register it as a buffer, or make it on the CPU."
            )

    def fits(self, shapes: Sequence[Sequence[Any]]) -> bool:
        """Whether the export holds for inputs of these shapes.

        A size that is symbolic in JAX stands for any from 2 on, up to its constraint. So does one
        in PyTorch, or from 3 on if the module cuts an item off.
        """
        given = list(itertools.chain(*shapes))
        own = [private_api.expression(n) for node in self.inputs for n in node.meta["val"].shape]
        least = 2 + any(
            isinstance(c, sympy.Ne) and c.rhs == 1 and c.lhs.is_Add for c in self._conditions
        )

        def shown(from_below: bool) -> list[bool]:
            """Which conditions hold for all sizes from the least up, or from the most down."""
            pairs = [
                (one, _any_size(n, least, from_below)) for one, n in zip(own, given, strict=True)
            ]
            sizes = {one: size for one, size in pairs if isinstance(one, sympy.Symbol)}
            needs = [
                one == size or sympy.sympify(one).xreplace(sizes) == size for one, size in pairs
            ]
            return needs + [one.xreplace(sizes) == sympy.true for one in self._conditions]

        return all(below := shown(True)) or all(map(max, below, shown(False)))

    def run(self, arrays: Sequence[jax.Array], rng: jax.Array) -> Values:
        """The value of each node."""
        values: Values = {n: jnp.asarray(to_numpy(t)) for n, t in self._constants.items()}
        values |= zip(self.inputs, arrays, strict=True)
        for node in self.steps:
            if node not in self._backward:
                values[node] = self._call(node, values, rng)
        return values

    def _call(self, node: Node, values: Values, rng: jax.Array) -> Any:
        if name_of(node) == _WITH_GRADIENTS:
            return self._with_gradients(node, values, rng)
        f, args, kwargs, _ = self.steps[node]
        args, kwargs = map_arg((args, kwargs), values.__getitem__)
        if node in self._draws:
            kwargs = {**kwargs, "rng": jax.random.fold_in(rng, self._draws[node])}
        if _is_pointwise(node):
            args = widen(list(args))  # PyTorch computes in 32 bits, and rounds the result.
            f = _with_channels_last(f) if node in self._images else f
        try:
            if f is operator.getitem and args[1] >= len(args[0]):
                raise NotImplementedError("with its indices")
            line = self._lines[node]
            with at_line(*line[:2]) if line else contextlib.nullcontext():
                return _typed(f(*args, **kwargs), node.meta.get("val"))
        except NotImplementedError as error:
            name = name_of(node.args[0] if f is operator.getitem else node)
            what = f"uses {name} {error}, which has no translation to JAX"
            fix = "Write that line with other operations."
            raise unsupported("The module", what, _line(node), fix) from None

    def _with_gradients(self, node: Node, values: Values, rng: jax.Array) -> Any:
        """The outputs of a custom `autograd.Function`, whose derivative is its `backward`."""
        outputs, cotangents, inputs, gradients = node.args
        needed = ancestors(gradients, among=self._backward)
        nodes = [one for one in self._backward if one in needed and one not in cotangents]
        reads = [*gradients, *(read for one in nodes for read in one.all_input_nodes)]
        known = {read: values[read] for read in reads if read in values}
        saved = [read for read in known if all(map(is_array, jax.tree.leaves(known[read])))]

        def backward(residuals: Any, given: Sequence[jax.Array]) -> Any:
            own = known | dict(zip([*saved, *cotangents], [*residuals[0], *given], strict=True))
            for one in nodes:
                own[one] = self._call(one, own, residuals[1])
            return None, [own[one] for one in gradients], None

        f: Any = jax.custom_vjp(lambda results, _, residuals: results)
        f.defvjp(lambda results, _, residuals: (results, residuals), backward)
        results, arguments, held = ([values[n] for n in some] for some in (outputs, inputs, saved))
        return f(results, arguments, (held, rng))

    def index_limits(self, label: str, values: Values) -> dict[Node, int]:
        """Each node whose values number the rows of a table, and how many rows that has.

        If they are the positions in a sequence, they are checked here.
        """
        limits: dict[Node, int] = {}
        for node, step in self.steps.items():
            if (name := name_of(node)) in ("embedding", "one_hot"):
                ids = step.args[name == "embedding"]
                while name_of(ids) in (*VIEWS, "expand") or (name_of(ids), *ids.args[1:]) == (
                    "add",
                    0,
                ):
                    ids = ids.args[0]
                rows = step.args[0].meta["val"].shape[0] if name == "embedding" else step.args[1]
                if isinstance(rows, int):
                    limits[ids] = min(rows, limits.get(ids, rows))
                    is_count = name_of(ids) == "arange" and _counts_from_0(*self.steps[ids].args)
                    if is_count and isinstance(size := values[ids].size, int) and size > rows:
                        what = f"looks up the position {size - 1} in a table of {rows} rows"
                        raise unsupported(
                            label, what, _line(node), f"Cut the inputs to a length of {rows}."
                        )
        return limits
