"""Finding dropout and batch normalisation in a traced step, whichever framework wrote them."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from adapters._core.jaxprs import PRODUCTS, shape_of, union
from adapters._core.keys import is_key
from adapters._core.trees import is_float

# What a value is made from. The bits above these belong to the sources that `Evidence` follows.
INPUTS, PARAMS, STATES, NOISE, _UNIFORM = (1 << bit for bit in range(5))
DATA = INPUTS | PARAMS | NOISE
DIRECT, APPLIED, READ = 1, 2, 4
"""How a source reaches a value: through no sum; as a mask or a statistic; in any way."""

_THRESHOLDS = ("lt", "le", "gt", "ge", "floor")
_SUMS = ("reduce_sum", "reduce_max", "reduce_min", *PRODUCTS)
_NORMALISING = {"sub": 1, "div": 1, "sqrt": 0, "rsqrt": 0}  # The operand that is the statistic.


class Evidence:
    """A rule for `flow` that follows coins, sums over the batch, and chosen states.

    A coin is tossed with odds that no input or weight has a say in. It is dropout once it masks an
    activation. A sum or a state is a statistic once it centres or scales something.
    """

    def __init__(self, follows_sums: bool) -> None:
        self._follows_sums = follows_sums
        self._bits: dict[Hashable, int] = {}
        self._coins: dict[int, JaxprEqn] = {}
        self._sums: dict[int, int] = {}
        self._direct_coins = self._direct_others = 0

    def follow(self, source: Hashable, is_coin: bool = False) -> int:
        """The mark of a source itself."""
        bit = self._bits.setdefault(source, _UNIFORM << 1 + 3 * len(self._bits))
        if is_coin:
            self._direct_coins |= bit
        else:
            self._direct_others |= bit
        return bit * (DIRECT | READ)

    def reaches(self, source: Hashable, how: int, mark: int) -> bool:
        return bool(mark & self._bits[source] * how)

    def masks(self, mark: int) -> list[JaxprEqn]:
        """The operations that draw the dropout masks on which a value depends."""
        return [e for coin, e in self._coins.items() if self.reaches(coin, APPLIED, mark)]

    def sums(self, how: int, mark: int, like: Any = None) -> Iterator[int]:
        """The sums over the batch that reach a value; given `like`, those of its size."""
        shape = getattr(like, "shape", ())
        sizes = {math.prod(shape[axis:]) for axis in range(len(shape) + (not shape))}
        for source, size in self._sums.items():
            if (like is None or size in sizes) and self.reaches(source, how, mark):
                yield source

    def rule(self, equation: JaxprEqn, marks: list[int]) -> int | None:
        name, mark = equation.primitive.name, union(marks)
        if name in _THRESHOLDS and is_float(equation.invars[0].aval):
            is_coin = sorted(marks) in ([_UNIFORM], [0, _UNIFORM])
            return self._coin(equation) if is_coin else mark & ~self._direct_others
        if _is_sampler(equation):
            return self._draw(equation, marks)
        if name in _SUMS:
            mark &= ~(self._direct_coins | self._direct_others)
        if name in ("reduce_sum", "psum"):
            return mark | self._sum(equation, mark)
        if name in ("mul", "select_n") and mark & (INPUTS | PARAMS | STATES):
            return mark | (mark & self._direct_coins) * APPLIED
        if name in _NORMALISING:
            return mark | (marks[_NORMALISING[name]] & self._direct_others) * APPLIED
        if name == "is_finite":
            return mark & ~self._direct_others
        return mark if name in _SUMS else None

    def _draw(self, equation: JaxprEqn, marks: list[int]) -> int:
        name = equation.params["name"]
        odds = union(marks[1:])  # The key comes first, and a module may hold it among its states.
        if name == "_bernoulli" and not odds & (INPUTS | PARAMS | STATES):
            return self._coin(equation)
        return _UNIFORM if name == "_uniform" and not odds else union(marks) | NOISE

    def _coin(self, equation: JaxprEqn) -> int:
        if any(isinstance(v, Literal) and v.val in (0, 1) for v in equation.invars):
            return 0  # A rate of 0 is how some modules turn dropout off.
        self._coins[id(equation)] = equation
        return self.follow(id(equation), is_coin=True) | NOISE

    def _sum(self, equation: JaxprEqn, mark: int) -> int:
        rank = len(shape_of(equation.invars[0]))
        is_by_row = rank > 1 and tuple(equation.params["axes"]) == (rank - 1,)
        if not (self._follows_sums and mark & (DATA | _UNIFORM)):
            return 0
        if is_by_row and equation.primitive.name != "psum":
            return 0
        self._sums[id(equation)] = math.prod(shape_of(equation.outvars[0]))
        return self.follow(id(equation))


def _is_sampler(equation: JaxprEqn) -> bool:
    """Whether this is the call of a function of `jax.random`, such as `_normal`."""
    is_private = equation.primitive.name == "jit" and equation.params["name"].startswith("_")
    return is_private and is_key(equation.invars[0].aval) and len(equation.outvars) == 1
