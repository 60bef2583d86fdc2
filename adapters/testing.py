"""A conformance check for adapters, ours and anyone's."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.contract import Adapter, OutputStates
from adapters._core.errors import listing
from adapters._core.paths import by_path, join, parts_of
from adapters._core.registry import adapt
from adapters._core.trees import Params, PyTree, States, is_array, is_float, is_key
from adapters.backends._layers import Builds

__all__ = ["check_adapter"]

_RULES = {
    "return type": "init and apply return OutputStates, with only arrays in params and states",
    "purity": "the same arguments give the same result, and are left as they were",
    "module untouched": "the user's module never changes",
    "stable states": "states keep one structure, shape and dtype from init on",
    "starting states": "init leaves states at their starting values",
    "keys": "typed and raw keys give the same result",
    "jit": "init and apply give the same result under jax.jit, on a new adapter too",
    "grad": "apply reads the params that it is given, and jax.grad works through it",
    "vmap": "apply gives the same result under jax.vmap",
    "scan": "apply gives the same result under jax.lax.scan",
    "remat": "apply gives the same result under jax.checkpoint",
    "to_module": "to_module accepts params and states",
}


def check_adapter(module: Any, *inputs: Any) -> None:
    """Check that the adapter of a module keeps the contract.

    The module is called about twenty times, so give a small one, with dropout and state if the
    framework has them.

    Args:
        module: Anything that `adapters.adapt` takes, an adapter included.
        *inputs: One batch, as the module's positional arguments.

    Raises:
        AssertionError: Names the first rule that is broken, and how.

    >>> check_adapter(lambda x: 2 * x, jnp.ones((3, 2)))
    """
    # An accelerator's default precision would let compiled and eager results drift apart.
    with jax.default_matmul_precision("highest"):
        check = _Check(module, inputs)
        start = check.check_init()
        expected = {mode: check.check_apply(start, mode) for mode in (True, False)}
        check.check_transforms(start, expected)
        with check.rule("to_module"):
            check.adapter.to_module(start.params, expected[True].states)


class _Broken(Exception):
    """How a rule was broken; `_Check.rule` adds which."""


class _Check:
    def __init__(self, module: Any, inputs: tuple[Any, ...]) -> None:
        self.module, self.contents = module, _contents(module)
        self.adapter = adapt(module)
        self.key = jax.random.key(0)
        # Only arrays pass through transforms: a string or a Python number stays as it is.
        self.leaves, self.structure = jax.tree.flatten(inputs)
        self.data = [jnp.asarray(leaf) if is_array(leaf) else None for leaf in self.leaves]

    def init(self, key: jax.Array, data: Any) -> Any:
        return self.adapter.init(key)(*self.inputs(data))

    def apply(self, *arguments: Any, mode: bool = True) -> Any:
        params, states, key, data = arguments
        return self.adapter.apply(params, states, mode, key)(*self.inputs(data))

    def inputs(self, data: Any) -> Any:
        leaves = [own if new is None else new for own, new in zip(self.leaves, data, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)

    def check_init(self) -> OutputStates:
        with self.rule("return type"):
            start = _well_typed("init", self.init(self.key, self.data))
        with self.rule("purity"):
            _same("A second init", self.init(self.key, self.data), start)
        with self.rule("keys"):
            _same("init with a raw key", self.init(jax.random.key_data(self.key), self.data), start)
        with self.rule("starting states"):
            if start.states is not None:
                other = [x * 2 + 1 if x is not None and is_float(x) else x for x in self.data]
                _same("init on other inputs", self.init(self.key, other).states, start.states)
            if (own := self.adapter.initial_weights()) is not None and own[1] is not None:
                _same("init, against initial_weights(),", start.states, own[1])
        return _copy(start)

    def check_apply(self, start: OutputStates, mode: bool) -> OutputStates:
        what = f"apply(training={mode})"
        weights: tuple[Any, Any] = _copy((start.params, start.states))
        with self.rule("return type"):
            first = _well_typed(what, self.apply(*weights, self.key, self.data, mode=mode))
        with self.rule("purity"):
            _same(f"What was passed to {what}", weights, (start.params, start.states))
            _same(f"A second {what}", self.apply(*weights, self.key, self.data, mode=mode), first)
        with self.rule("stable states"):
            _same_form(what, first.states, start.states)
            for path, leaf in by_path(start.states).items():
                if jax.typeof(leaf).weak_type:
                    raise _Broken(f"init gave a weakly typed {path!r}. Give it an explicit dtype.")
        with self.rule("keys"):
            raw = jax.random.key_data(self.key)
            _same(f"{what} with a raw key", self.apply(*weights, raw, self.data, mode=mode), first)
        return first

    def check_transforms(self, start: OutputStates, expected: dict[bool, OutputStates]) -> None:
        arguments = start.params, start.states, self.key, self.data
        trained = expected[True]
        with self.rule("jit"):
            _same("init", _compiled(self.init, self.key, self.data), start)
            if not isinstance(self.module, Adapter):  # A loaded model is applied with no init.
                self.adapter = adapt(self.module)
            both = _compiled(lambda a: {m: self.apply(*a, mode=m) for m in expected}, arguments)
            _same("apply, by training mode,", both, expected)
        with self.rule("grad"):
            self.check_grad(*arguments)
        with self.rule("vmap"):
            twice = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), (arguments, trained))
            _same("apply", _compiled(jax.vmap(self.apply), *twice[0]), twice[1])
        with self.rule("scan"):
            _same("apply", _compiled(self.first_of_scan, *arguments), trained)
        with self.rule("remat"):
            _same("apply", _compiled(jax.checkpoint(self.apply), *arguments), trained)

    def check_grad(self, params: Params, states: States, key: jax.Array, data: Any) -> None:
        if not jax.tree.leaves(params):
            return

        def preds(params: Params) -> Any:
            return self.apply(params, states, key, data).preds

        def total(params: Params) -> Any:
            return sum((x.sum() for x in jax.tree.leaves(preds(params)) if is_float(x)), 0.0)

        jax.eval_shape(jax.grad(total, allow_int=True), params)
        program = jax.make_jaxpr(preds)(params).jaxpr
        read = {id(v) for v in (*program.outvars, *(v for e in program.eqns for v in e.invars))}
        if not any(id(v) in read for v in program.invars):
            raise _Broken("apply never reads params, so training would change nothing.")

    def first_of_scan(self, params: Params, states: States, key: jax.Array, data: Any) -> Any:
        def step(states: States, _: None) -> tuple[Any, Any]:
            out = self.apply(params, states, key, data)
            return out.states, out

        return jax.tree.map(lambda leaf: leaf[0], jax.lax.scan(step, states, length=2)[1])

    @contextlib.contextmanager
    def rule(self, name: str) -> Iterator[None]:
        """Blame `name` for any error in this block, unless the module has changed."""
        try:
            yield
        except _Broken as error:
            self.check_module()
            raise self.failure(name, str(error)) from None
        except Exception as error:
            raise self.failure(name, f"It raised {type(error).__name__}: {error}") from error
        self.check_module()

    def check_module(self) -> None:
        before, after = self.contents, _contents(self.module)
        changed = [path for path in before if before[path] != after.get(path)]
        changed += [path for path in after.keys() - before.keys() if isinstance(after[path], bytes)]
        if changed:
            raise self.failure("module untouched", f"These changed: {listing(changed)}.") from None

    def failure(self, name: str, detail: str) -> AssertionError:
        culprit = type(self.adapter).__name__
        return AssertionError(f"{culprit} breaks the rule {name!r} ({_RULES[name]}). {detail}")


def _compiled(f: Callable[..., Any], *args: PyTree) -> Any:
    # Run once, so optimizing would cost more than it saves.
    return jax.jit(f, compiler_options={"xla_backend_optimization_level": 0})(*args)


def _copy(tree: PyTree) -> Any:
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def _well_typed(what: str, out: PyTree) -> OutputStates:
    if not isinstance(out, OutputStates):
        raise _Broken(f"{what} gave {type(out).__name__}, not OutputStates(preds, params, states).")
    for path, leaf in by_path({"params": out.params, "states": out.states}).items():
        if not is_array(leaf):
            raise _Broken(f"{what} gave {type(leaf).__name__} at {path!r}.")
    return _copy(out)


def _same_form(what: str, got: Any, expected: Any) -> None:
    structure: Any = jax.tree.structure(got)
    if structure != jax.tree.structure(expected):
        raise _Broken(f"{what} has the structure {structure}, not {jax.tree.structure(expected)}.")
    for (path, a), b in zip(by_path(got).items(), jax.tree.leaves(expected), strict=True):
        a, b = jax.typeof(a), jax.typeof(b)
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            raise _Broken(f"{what} has {a.dtype}{a.shape} at {path!r}, not {b.dtype}{b.shape}.")


def _same(what: str, got: Any, expected: Any) -> None:
    _same_form(what, got, expected)
    for (path, a), b in zip(by_path(got).items(), jax.tree.leaves(expected), strict=True):
        a, b = _numbers(a), _numbers(b)
        if jnp.issubdtype(a.dtype, jnp.inexact):
            tolerance = max(1e-4, 8 * float(jnp.finfo(a.dtype).eps))
            a, b = a.astype(complex), b.astype(complex)
            scale = np.abs(b[np.isfinite(b)]).max(initial=1)
            equal = np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)
        else:
            equal = np.array_equal(a, b)
        if not equal:
            raise _Broken(f"{what} has other values at {path!r}.")


def _numbers(leaf: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def _contents(root: Any) -> dict[str, Any]:
    """By path, the bytes of each array that an object holds, and each public setting."""
    found: dict[str, Any] = {}
    seen: dict[int, Any] = {}

    def visit(obj: Any, path: str, public: bool) -> None:
        if is_array(obj):
            found[path] = b"tracer" if isinstance(obj, jax.core.Tracer) else _numbers(obj).tobytes()
        elif isinstance(obj, bool | int | float | str | None):
            if public:  # Private ones are often caches.
                found[path] = repr(obj)
        elif not (id(obj) in seen or isinstance(obj, type | Builds) or inspect.ismodule(obj)):
            seen[id(obj)] = obj
            for name, part in parts_of(obj):
                visit(part, join(path, name), public and not str(name).startswith("_"))

    visit(root, "", True)
    return found
