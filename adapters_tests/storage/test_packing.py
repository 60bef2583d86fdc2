import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adapters._saving.archive import open_saved, save
from adapters._saving.manifest import pack, unpack
from adapters_tests.storage.helpers import bits, noise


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
    value, arrays = pack(tree, "callbacks")
    assert all(name.startswith("callbacks/") for name in arrays)
    save(tmp_path / "state", arrays, {"tree": value})
    saved = open_saved(tmp_path / "state")
    back = unpack(saved.meta["tree"], saved.read(saved.shapes))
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
def test_anything_else_is_named_by_its_place(bad):
    with pytest.raises(TypeError, match="'state/best/1'"):
        pack({"best": [0, bad]}, "state")
