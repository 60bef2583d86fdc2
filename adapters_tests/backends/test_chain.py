import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters import chain
from adapters_tests import zoo
from adapters_tests.backends.calls import (
    KEY,
    X,
    assert_close,
    jit,
    layer_shapes,
    run,
    start,
)
from adapters_tests.tools import by_path
from adapters_tests.zoo.function import classifier, dropper, linear, reporter


def test_stages_run_in_the_order_given_with_weights_by_name():
    adapter, params, states = start(chain(z=jnp.exp, a=classifier()), X)
    assert list(adapter.stages) == ["z", "a"]
    assert params["z"] is None and list(by_path(states)) == ["a/norm/mean", "a/norm/var"]
    alone = adapters.adapt(classifier()).apply(params["a"], states["a"], True, KEY)(np.exp(X))
    out = adapter.apply(params, states, True, KEY)(X)
    assert_close((out.preds, out.states["a"]), (alone.preds, alone.states))
    assert start(chain(only=jnp.exp), X)[1:] == (None, None)


def test_each_stage_has_its_own_key():
    kept = run(chain(a=dropper(), b=dropper()), jnp.ones((6, 64))).preds > 0
    assert 0.15 < kept.mean() < 0.35


def test_tuples_go_by_position_and_dicts_by_name_or_whole():
    stages = chain(
        split=lambda x: (x, 2 * x),
        name=lambda a, b: {"small": a, "large": b},
        subtract=lambda large, small: {"gap": large - small},
        whole=lambda parts: parts["gap"],
    )
    assert_close(run(stages, X).preds, X)


def test_an_error_names_its_stage():
    with pytest.raises(ValueError, match=r"(?s)Did you mean 'right'.*stage 'second'"):
        start(chain(first=lambda x: {"left": x, "rigth": x}, second=lambda left, right: left), X)
    with pytest.raises(TypeError, match=r"(?s)No adapter knows.*stage 'head'"):
        chain(head=3)


def test_bad_names_are_refused():
    with pytest.raises(ValueError, match="at least one stage"):
        chain()
    with pytest.raises(ValueError, match="'a/b'"):
        chain(**{"a/b": jnp.exp})
    with pytest.raises(ValueError, match="Did you mean 'head'"):
        adapters.Model(chain(head=linear), params={"haed": {"w": X}})
    with pytest.raises(TypeError, match="dict by stage name"):
        adapters.Model(chain(head=linear), params=[X])


def test_given_params_go_to_their_stage_and_the_others_make_their_own():
    model = adapters.Model(chain(body=linear, head=reporter()), params={"body": {"w": X[:4]}})
    preds = model.predict(X)
    assert_close(preds, X @ X[:4] @ model.params["head"]["kernel"])


def test_losses_of_one_name_from_two_stages_both_count():
    stages = chain(a=reporter(), pad=lambda x: jnp.pad(x, ((0, 0), (0, 1))), b=reporter())
    logs = adapters.Model(stages).test_on_batch(X)
    assert logs["loss"] == pytest.approx(logs["activity"] + logs["activity_1"])


@pytest.mark.costly
def test_every_family_works_as_a_stage(family):
    stages = chain(body=family.classifier(), head=jax.nn.softmax)
    adapter, params, states = start(stages, X)
    states = jit(adapter.apply(params, states, True, KEY))(X).states
    trained = adapter.to_module(params, states)
    preds = jit(trained)(X)

    assert_close(jax.nn.softmax(family.call_native(trained.stages["body"], X)), preds)
    assert_close(run(trained, X, training=False).preds, preds)
    assert all(adapter.layer_path(path).startswith("body/") for path in by_path(states))
    shapes = jax.eval_shape(adapter.layer_outputs(params, states), X)
    assert shapes["body"].shape == shapes["head"].shape == (6, 3)


@pytest.mark.backend("linen", "equinox")
def test_a_linen_body_and_an_equinox_head_train_together():
    import equinox as eqx

    stages = chain(body=zoo.load("linen").classifier(), head=eqx.nn.Linear(3, 2, key=KEY))
    model = adapters.Model(stages, loss="crossentropy", optimizer=optax.sgd(0.1))
    model.init(X)
    before = by_path(model.params)
    losses = model.fit(X, np.arange(6) % 2, epochs=5, verbose=0).history["loss"]

    assert losses[-1] < losses[0]
    assert not any(np.array_equal(before[path], new) for path, new in by_path(model.params).items())
    assert_close(model.to_module().stages["head"].weight, model.params["head"].weight)
    assert_close(adapters.Model(model.to_module()).predict(X), model.predict(X))
    assert layer_shapes(stages, X)["body/Dense_0"] == (6, 8)
