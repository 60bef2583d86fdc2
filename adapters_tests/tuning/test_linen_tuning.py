import jax
from flax import linen as nn

from adapters_tests.tuning.merged_form import check


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.MultiHeadAttention(2, qkv_features=14)(x), None


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x):
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
        return nn.scan(nn.remat(Block), **axes)()(x, None)[0]


def test_attention_under_scan_and_remat_has_factors_for_each_layer():
    x = jax.random.normal(jax.random.key(1), (5, 11, 6))
    shapes = check(Stack(), x, ["*/query/kernel", "*/out/kernel"])
    assert list(shapes.values()) == [(3, 14, 2), (3, 2, 6), (3, 6, 2), (3, 2, 14)]
