"""What differs between the supported versions of JAX and the frameworks.

Each shim tests for the feature, and says which version makes it needless. One for a framework
takes that framework's module or object as an argument.
"""

import contextlib
import dataclasses
import enum
import functools
import importlib
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from types import ModuleType
from typing import Any, Literal, TypeVar

import jax
import jax.export  # `import jax` leaves it out. Needless from JAX 0.8.0.
from jax.extend.core import Primitive
from jax.sharding import Mesh
from jax.tree_util import PyTreeDef, default_registry

T = TypeVar("T")
Context = contextlib.AbstractContextManager[Any]
VariableKind = Literal["hijax", "ref"]
"""The kinds of NNX variable that are changed in place."""


class cached_property(functools.cached_property[T]):  # noqa: TID251
    """Python's holds one lock for all instances, which can deadlock. Needless from Python 3.12."""

    def __init__(self, func: Callable[[Any], T]) -> None:
        super().__init__(func)
        self.lock = contextlib.nullcontext()


class JaxError(enum.Enum):
    """The errors that only their text tells apart. A group captures the name of an axis."""

    OUT_OF_MEMORY = "RESOURCE_EXHAUSTED|Out of memory"
    NEEDS_EXPLICIT_AXES = "Auto"
    NEEDS_MESH = "non-empty mesh"
    UNEVEN_SPLIT = "evenly divide"
    MISSING_MESH_AXIS = r"Resource axis: (\S+) of"
    UNBOUND_AXIS = r"unbound axis name: (\S+?)\.?(?:\s|$)"
    BATCHED_OUTPUT = "out_axes"

    def found_in(self, error: BaseException) -> list[str]:
        return re.findall(self.value, str(error))


def _moved(name: str, new: str, old: str) -> Any:
    """A name from its new module, or failing that from its old one."""
    module = importlib.import_module(new)
    if hasattr(module, name):
        return getattr(module, name)
    # JAX deprecated some of the old names a few releases before it gave them a new place.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return getattr(importlib.import_module(old), name)


# Needless from JAX 0.8.0.
enable_x64: Callable[[bool], Context] = _moved("enable_x64", "jax", "jax.experimental")

# Needless from JAX 0.10.0.
_CORE = "jax.extend.core", "jax.core"
get_opaque_trace_state: Callable[[], object] = _moved("get_opaque_trace_state", *_CORE)
set_current_trace: Callable[[Any], Context] = _moved("set_current_trace", *_CORE)
take_current_trace: Callable[[], Context] = _moved("take_current_trace", *_CORE)


def has_x64() -> bool:
    return jax.config.jax_enable_x64  # type: ignore[attr-defined]


def bind_primitive(primitive: Primitive, operands: Sequence[Any], params: dict[str, Any]) -> Any:
    """Run a primitive with the parameters of an equation. Needless from JAX 0.9.2."""
    own: Any = primitive.get_bind_params(params)
    functions, keywords = own if isinstance(own, tuple) else ((), own)
    return primitive.bind(*functions, *operands, **keywords)


def get_mesh() -> Mesh:
    """The mesh of `jax.set_mesh`, which must be set. Needless from JAX 0.8.1."""
    if hasattr(jax.sharding, "get_mesh"):
        return jax.sharding.get_mesh()
    return jax.numpy.zeros(()).sharding.mesh  # type: ignore[attr-defined]


@contextlib.contextmanager
def traced_under(mesh: Mesh) -> Iterator[None]:
    """Within a trace, a block whose partition specs refer to this mesh. Needless from JAX 0.8.0."""
    older = contextlib.nullcontext() if hasattr(jax.sharding, "get_mesh") else mesh
    with older, jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        yield


def is_tree_node(cls: type) -> bool:
    """Whether instances of a class are pytree nodes. Needless from JAX 0.10.0."""
    if hasattr(jax.tree_util, "is_tree_node"):
        return jax.tree_util.is_tree_node(cls)
    # Unpickling a structure looks its classes up, and runs none of their code.
    custom: Any = jax.tree.structure(jax.tree_util.Partial(len))
    registry, nodes = custom.__getstate__()
    kind, arity, static, _, *counts = nodes.pop()
    try:
        state = registry, [*nodes, (kind, arity, static, cls, *counts)]
        PyTreeDef.__new__(PyTreeDef).__setstate__(state)
    except RuntimeError:
        return issubclass(cls, tuple) and hasattr(cls, "_fields")
    return True


def tree_node(cls: type[T], static: Any, children: Sequence[Any]) -> T | None:
    """An instance of a pytree class, or None if JAX cannot make it. Needless from JAX 0.8.0."""
    if hasattr(PyTreeDef, "from_node_data_and_children"):
        leaves = [jax.tree.structure(0)] * len(children)
        structure = PyTreeDef.from_node_data_and_children(default_registry, (cls, static), leaves)
        return structure.unflatten(children)
    if hasattr(cls, "tree_unflatten"):
        return cls.tree_unflatten(static, children)  # type: ignore[attr-defined]
    if not (dataclasses.is_dataclass(cls) and isinstance(static, tuple)):
        return None
    # An instance whose fields hold their own names shows which of them are the children.
    named, fields = object.__new__(cls), [field.name for field in dataclasses.fields(cls)]
    for name in fields:
        object.__setattr__(named, name, name)
    of_children, of_static = default_registry.flatten_one_level(named) or ((), ())
    names = [*of_children, *of_static]
    if not all(name in fields for name in names):
        return None
    return cls(**dict(zip(names, [*children, *static], strict=True)))


def bridge_attributes(bridge: object) -> tuple[str, str]:
    """The names of a `ToNNX`'s linen module and of its streams. Needless from Flax 0.12.0."""
    prefix = "to_nnx__" if "to_nnx__module" in vars(bridge) else ""
    return f"{prefix}module", f"{prefix}rngs"


def bridge_streams(bridge: Any, given: Any) -> Any:
    """`rngs` for a call of a `ToNNX`, with a default that linen sees. Needless from Flax 0.12.0."""
    if "to_nnx__module" in vars(bridge):
        return given
    streams = dict((given or bridge.rngs).items())
    if "params" not in streams and "default" in streams:
        streams["params"] = streams.pop("default")
    return streams


def raw_value(variable: Any) -> Any:
    """The value of an NNX variable as it is stored. Needless from Flax 0.12.1."""
    return variable.get_raw_value() if hasattr(variable, "get_raw_value") else variable.raw_value


def is_of_kind(variable: Any, kind: VariableKind) -> bool:
    """Whether an NNX variable is of this kind. Needless from Flax 0.12.3."""
    return bool(getattr(variable, _flag(variable, kind), False))


def _flag(variable: Any, kind: VariableKind) -> str:
    return kind if hasattr(variable, kind) else {"hijax": "is_hijax", "ref": "has_ref"}[kind]


def with_kind(
    nnx: ModuleType, module: T, kind: VariableKind, wanted: bool, paths: Collection[tuple[Any, ...]]
) -> T:
    """A copy whose variables at `paths` are of this kind, or are not. Needless from Flax 0.12.8."""
    if hasattr(nnx, "with_vars"):
        only = nnx.filterlib.PathIn(*paths)
        return nnx.with_vars(module, **{kind: wanted}, only=only, allow_duplicates=True)

    def changed(path: tuple[Any, ...], variable: Any) -> Any:
        if path not in paths:
            return variable
        if hasattr(variable, "get_raw_value"):
            return variable.copy(**{_flag(variable, kind): wanted})
        return jax.tree.map(jax.new_ref if wanted else lambda ref: ref[...], variable)

    graphdef, state = nnx.split(module)  # Unlike `vars_as`, this keeps shared variables shared.
    return nnx.merge(graphdef, nnx.map_state(changed, state))


def ordinary_variables(nnx: ModuleType) -> Context:
    """A block whose new NNX variables are of neither kind. Needless from Flax 0.12.3."""
    if hasattr(nnx, "var_defaults"):
        return nnx.var_defaults(hijax=False, ref=False)
    return nnx.use_hijax(False) if hasattr(nnx, "use_hijax") else nnx.use_refs(False)


@functools.cache
def cpu_convolution_options() -> dict[str, str]:
    """Compiler options that leave convolutions to Eigen. Needless from JAX 0.12.

    YNNPACK's take twice as long for up to 64 channels, as most first layers have.
    """
    kinds = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    options = {"xla_cpu_experimental_ynn_fusion_type": kinds}
    if jax.__version_info__[:2] != (0, 10):
        return {}
    try:
        jax.jit(lambda: None, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return options
