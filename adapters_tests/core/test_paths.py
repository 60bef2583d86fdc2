from typing import NamedTuple

import jax
import numpy as np
import optax
import pytest

import adapters

X, ONE = np.ones((2, 1), "float32"), np.float32(1)


class Layer(NamedTuple):
    weight: float


def trained(params, optimizer=None, **options):
    """The params after one step on their sum, which takes 1 from each that trains."""
    model = adapters.Model(
        lambda params, x: x * sum(jax.tree.leaves(params)),
        lambda y_pred: y_pred.mean(),
        optimizer=optimizer or optax.sgd(1.0),
        params=params,
        **options,
    )
    model.train_on_batch(X)
    return jax.tree.map(float, model.params)


def test_keys_indices_and_fields_are_joined():
    params = {"layers": [Layer(ONE), None, {0: ONE}]}
    assert trained(params, freeze="layers/0/weight") == {"layers": [Layer(1), None, {0: 0}]}
    assert trained(params, freeze="layers/2/0") == {"layers": [Layer(0), None, {0: 1}]}


def test_two_leaves_of_one_spelling_both_survive():
    params = {"a/b": ONE, "a": {"b": 3 * ONE}}
    assert trained(params) == {"a/b": 0, "a": {"b": 2}}
    assert trained(params, freeze="a/b#1") == {"a/b": 1, "a": {"b": 2}}


NESTED = {"net": {"dense_10": {"bias": ONE}}, "other": ONE}


@pytest.mark.parametrize("pattern", ["net", "net/", "*/bias"])
def test_a_glob_names_a_path_or_a_whole_layer(pattern):
    assert trained(NESTED, freeze=pattern) == {"net": {"dense_10": {"bias": 1}}, "other": 0}


@pytest.mark.parametrize("pattern", ["net/dense_1", "dense_10"])
def test_a_glob_names_no_part_of_a_name_and_starts_at_the_root(pattern):
    with pytest.raises(ValueError, match="matches nothing"):
        trained(NESTED, freeze=pattern)


def test_the_first_pattern_wins_and_each_must_count():
    params, slow, fast = {"head": {"w": ONE}, "body": {"w": ONE}}, optax.sgd(1.0), optax.sgd(2.0)
    assert trained(params, {"head": fast, "*": slow}) == {"head": {"w": -1}, "body": {"w": 0}}
    with pytest.raises(ValueError, match="'head' has no effect"):
        trained(params, {"*": slow, "head": fast})
    with pytest.raises(ValueError, match=r"matches nothing\. Did you mean 'head/w'"):
        trained(params, {"haed/w": fast, "*": slow})


def test_layers_are_named_after_their_class_and_numbered():
    class MLPBlock(adapters.nn.Linear):
        pass

    class F1Score(adapters.nn.Linear):
        pass

    class Net(adapters.Module):
        def call(self, x):
            return F1Score(1)(MLPBlock(1)(MLPBlock(1)(MLPBlock(1)(x))))

    params = adapters.adapt(Net()).init(jax.random.key(0))(X).params
    assert set(params) == {"mlp_block", "mlp_block_1", "mlp_block_2", "f1_score"}
