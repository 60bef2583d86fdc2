import equinox as eqx
import jax
import optax

import adapters
from adapters_tests.tools import points, same_bits
from adapters_tests.tuning.ties import check_tied

X, _ = points(16)


def layer(seed):
    return eqx.nn.Linear(4, 4, use_bias=False, key=jax.random.key(seed))


class Sharing(eqx.Module):
    shared: eqx.nn.Shared

    def __call__(self, x):
        first, second = self.shared()
        return second(first(x))


def test_a_layer_that_is_held_twice_answers_to_both_names():
    check_tied(eqx.nn.Sequential([layer(0)] * 2), ["layers/0/weight", "layers/1/weight"], X)


def test_a_shared_weight_answers_to_both_names():
    shared = eqx.nn.Shared((layer(0), layer(1)), lambda p: p[1].weight, lambda p: p[0].weight)
    check_tied(Sharing(shared), [f"shared/pytree/{i}/weight" for i in (0, 1)], X)


def test_a_frozen_copy_keeps_its_values_when_the_trained_one_is_loaded(tmp_path):
    def make():
        twice = eqx.nn.Sequential([layer(0)] * 2)
        return adapters.Model(twice, "mse", optimizer=optax.sgd(0.1), freeze="layers/0")

    model, loaded = make(), make()
    model.train_on_batch(X, X)
    model.save(tmp_path / "small", trainable_only=True)
    loaded.load_weights(tmp_path / "small")
    assert same_bits(loaded.params, model.params)
