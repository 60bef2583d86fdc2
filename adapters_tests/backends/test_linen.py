import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adapters
from adapters_tests.backends.calls import (
    KEY,
    X,
    assert_close,
    jit,
    layer_shapes,
    run,
    start,
)
from adapters_tests.zoo import linen as zoo

ONES = jnp.ones((6, 64))


class Sower(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("trace", "x", x)
        self.sow("losses", "penalty", x.sum())
        self.sow("losses", "penalty", x.max())
        adapters.add_metric("least", x.min())
        self.variable("kept", "pair", lambda: (jnp.zeros(2), 1.0))
        return x


def test_init_gives_linens_own_weights():
    _, params, states = start(zoo.classifier(), X)
    assert_close({"params": params, **states}, jit(zoo.classifier().init)(KEY, X))


def test_any_stream_works_on_a_new_adapter_and_is_split_by_a_scan():
    class Step(nn.Module):
        def __call__(self, carry, _):
            return carry, jax.random.uniform(self.make_rng("jitter"))

    class Loop(nn.Module):
        @nn.compact
        def __call__(self, x):
            loop = nn.scan(Step, split_rngs={"params": False, "jitter": True}, length=5)
            return loop()(x, None)[1]

    assert len(np.unique(adapters.adapt(Loop()).apply(None, None, True, KEY)(X).preds)) == 5


def test_sown_losses_count_and_sown_values_are_not_state():
    model = adapters.Model(Sower())
    logs = model.test_on_batch(X)
    assert list(model.states) == ["kept"]
    sown = {"penalty": X.sum(), "penalty_1": X.max(), "least": X.min()}
    assert_close(dict(logs), {"loss": X.sum() + X.max(), **sown})


def test_a_module_bound_to_sown_values_keeps_its_structure():
    bound = Sower().bind(Sower().init(KEY, X))
    adapter, params, states = start(bound, X)
    assert_close(adapter.apply(params, states, True, KEY)(X).states, states)


def test_init_does_not_run_an_update_that_training_makes():
    class Tracker(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            mean = self.variable("stats", "mean", jnp.zeros, ())
            if train:
                mean.value = x.mean()
                x = x * self.param("only_in_training", nn.initializers.ones, ())
            return x

    _, params, states = start(Tracker(), X + 100)
    assert params == {"only_in_training": 1} and states == {"stats": {"mean": 0}}
    assert_close(run(Tracker(), X).states, {"stats": {"mean": X.mean()}})


@pytest.mark.parametrize("field", [True, False, None])
def test_a_mode_field_is_set(field):
    class Flagged(nn.Module):
        train: bool | None

        @nn.compact
        def __call__(self, x):
            return nn.Dropout(0.5, deterministic=not self.train)(x)

    for module in (Flagged(field), nn.Dropout(0.5, deterministic=field)):
        assert run(module, ONES).preds.min() == 0
        assert run(module, ONES, training=False).preds.min() == 1


def test_a_module_without_call_is_refused():
    class Parts(nn.Module):
        def encode(self, x):
            return x

    with pytest.raises(TypeError, match="Give it a __call__"):
        adapters.adapt(Parts())


def test_layer_outputs_also_inside_a_transform():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(nn.remat(nn.Dense)(8, name="inner")(x))

    assert layer_shapes(Net(), X) == {"": (6, 3), "inner": (6, 8), "Dense_0": (6, 3)}


def test_init_and_apply_work_as_a_pair():
    dense = nn.Dense(3)
    preds, params, _ = run((dense.init, dense.apply), X)
    assert_close(preds, dense.apply(params, X))


def test_a_tuple_of_modules_is_pointed_to_chain():
    with pytest.raises(TypeError, match=r"adapters\.chain"):
        adapters.adapt((nn.Dense(3), nn.Dense(3)))


def test_a_state_that_escapes_from_a_transform_in_a_loss_is_named():
    def loss(model, x):
        return jax.checkpoint(lambda x: model(x))(x) ** 2

    with pytest.raises(ValueError, match=r"escaped from a JAX transform.*remat=True"):
        adapters.Model(nn.BatchNorm(), loss, optimizer="sgd").fit(jnp.eye(4), verbose=0)
