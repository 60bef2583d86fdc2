"""Several functions as one program: each is traced, and those that are alike run together.

Functions that differ only in their constants, such as a learning rate, become one function of a
member's number, which looks those constants up in tables.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from adapters._core.devices import on_cpu
from adapters._core.trees import PyTree, Shapes, is_key, shapes_of
from adapters._jaxpr import analysis
from adapters._jaxpr.analysis import AnyJaxpr, opened
from adapters._jaxpr.compile_cache import on_host, program_keys, snapshot
from adapters._jaxpr.rewrite import CUSTOM, Values, bind, entered, is_control_flow


class TracedGroup:
    """Functions of `(own, shared)`, traced. `own` has an entry for each on its arrays' first axis.

    Attributes:
        results: The shapes of what each function returns.
        kinds: The numbers of the functions, in groups that differ only in their constants.
    """

    def __init__(
        self, functions: Sequence[Callable[..., PyTree]], own: PyTree, shared: PyTree
    ) -> None:
        one = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), own)
        traces = [jax.make_jaxpr(f, return_shape=True)(one, shapes_of(shared)) for f in functions]
        self._programs, self.results = map(list, zip(*traces, strict=True))
        self._own, self._shared = jax.tree.leaves(own), jax.tree.leaves(shared)
        kinds: dict[Hashable, list[int]] = {}
        for number, (form, _) in enumerate(program_keys(self._programs, _may_vary)):
            kinds.setdefault(form, []).append(number)
        self.kinds = list(kinds.values())

    def run(self, spread: bool = False) -> list[jax.Array]:
        """The leaves of all the results, stacked. `own` may be `spread` over devices."""
        if len(self.kinds) == 1:
            return _mapped(self._programs, self._own, self._shared, spread)
        parts = []
        for kind in self.kinds:
            own = [leaf[np.array(kind)] for leaf in self._own]
            parts.append(_mapped([self._programs[i] for i in kind], own, self._shared, spread))
        order = np.argsort(np.concatenate(self.kinds))
        return [jnp.concatenate(leaves)[order] for leaves in zip(*parts, strict=True)]


def _is_vectorized(program: ClosedJaxpr, spread: bool) -> bool:
    """Whether to run the members under `vmap`, and not in a loop."""
    operations = [equation for equation, _ in analysis.equations(program)]
    if analysis.calls_python(program) or any(map(analysis.has_effects, program.eqns)):
        return False
    if any(is_key(v.aval) and "rbg" in v.aval.str_short() for e in operations for v in e.invars):
        return False  # Under `vmap`, keys of these kinds would all draw from the first member's.
    if any(one.primitive.name.startswith("dot_product_attention") for one in operations):
        return False  # cuDNN's rule for `vmap` takes no mask that the members share.
    has_convolution = any(one.primitive.name == "conv_general_dilated" for one in operations)
    return spread or not (has_convolution and on_cpu())


def _mapped(
    programs: list[ClosedJaxpr], own: Values, shared: Values, spread: bool
) -> list[jax.Array]:
    def one(member: tuple[jax.Array, Values]) -> list[jax.Array]:
        return list(map(jnp.asarray, _run_as(programs, member[0], *member[1], *shared)))

    members = jnp.arange(len(programs)), own
    if len(programs) > 1 and _is_vectorized(programs[0], spread):
        with contextlib.suppress(NotImplementedError):  # JAX cannot vectorize every operation.
            return jax.vmap(one)(members)
    # With several members in each trip, other cores have work while one runs a serial operation.
    return jax.lax.scan(lambda _, member: (None, one(member)), None, members, unroll=4)[1]


def _may_vary(equation: JaxprEqn) -> bool:
    return is_control_flow(equation) or equation.primitive.name in CUSTOM


def _run_as(programs: Sequence[AnyJaxpr], member: jax.Array, *arguments: Any) -> Values:
    """Run the first of these programs of one form, with the constants of number `member`."""
    constants = zip(*map(_constants_in, programs), strict=True)
    alike = zip(*(opened(program).eqns for program in programs), strict=True)
    return analysis.interpret(
        programs[0],
        arguments,
        lambda _, operands: _one(next(alike), member, operands),
        lambda atom, _: _looked_up(next(constants), member, atom.aval),
    )


def _constants_in(program: AnyJaxpr) -> list[Any]:
    """Those outside inner programs, in the order in which `interpret` asks for them."""
    jaxpr = opened(program)
    atoms = *(v for equation in jaxpr.eqns for v in equation.invars), *jaxpr.outvars
    return [*getattr(program, "consts", ()), *(v.val for v in atoms if isinstance(v, Literal))]


def _one(each: Sequence[JaxprEqn], member: jax.Array, operands: Values) -> Values:
    """Run one operation for a member. `each` holds that operation from every program."""
    first = each[0]
    inner = list(zip(*map(analysis.programs_in, each), strict=True))
    if all(program is programs[0] for programs in inner for program in programs):
        return bind(first, operands)
    if not _may_vary(first):  # Their constants are equal now, but the first's may yet be changed.
        return bind(first, operands, **{key: snapshot(v) for key, v in first.params.items()})

    def run(program: AnyJaxpr, *given: Any) -> Values:
        return _run_as(next(all_ for all_ in inner if all_[0] is program), member, *given)

    if first.primitive.name in CUSTOM:  # The step has taken its derivative already.
        return run(first.params["call_jaxpr"], *operands)
    return entered(first, run, operands)


def _looked_up(constants: Sequence[Any], member: jax.Array, like: Shapes) -> Any:
    first = constants[0]
    if all(one is first for one in constants):
        return first
    arrays = list(map(on_host, constants))
    if len({array.tobytes() for array in arrays}) == 1:
        return snapshot(first)
    if is_key(like):
        return jnp.stack(constants)[member]
    return jnp.asarray(np.stack(arrays), like.dtype)[member]
