import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adapters_tests.storage.helpers import Keeper, bits, noise, round_trip, train


@pytest.mark.bits
def test_a_tree_comes_back_with_its_types_and_bits(tmp_path):
    tree = {
        "plain": [None, True, 2**70, 0.1, -math.inf, "é", (), {}, {"tuple": (1, [2])}],
        "scalars": (np.float64(0.1), np.int64(2**60 + 1), np.bool_(True), np.str_("a")),
        "small": [noise("bfloat16").T, np.zeros((0, 2)), np.array(1.5), np.array(["cat", "é"])],
        "a/b": noise("float64", (50, 2)),
        "a": {"b": noise("int64", (50, 2)), "c": noise("float32", (50, 2))},
        "jax": [jnp.ones(2, jnp.bfloat16), jax.random.key(3)],
    }
    back = round_trip(tree, tmp_path)
    assert list(back) == list(tree)
    assert jax.tree.structure(back) == jax.tree.structure(tree)
    for got, given in zip(jax.tree.leaves(back), jax.tree.leaves(tree), strict=True):
        assert type(got) is type(given)
        assert bits(got) == bits(given) if hasattr(given, "dtype") else got == given
        assert not isinstance(got, np.ndarray) or got.flags.writeable


@pytest.mark.parametrize(
    "bad",
    [{1}, object(), {1: 2}, np.array([None]), collections.namedtuple("Pair", "a b")(1, 2), b"x"],
)
def test_anything_else_is_named_by_its_place(bad, tmp_path):
    with pytest.raises(TypeError, match="Keeper/0/best/1'"):
        train(tmp_path, 1, Keeper({"best": [0, bad]}))
