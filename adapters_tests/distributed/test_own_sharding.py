"""A module's own annotations and constraints, and the user's own mesh."""

import copy
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import adapters
from adapters.callbacks import LambdaCallback
from adapters_tests.distributed.annotated import DRAW, NNX, RULES, Linen, X, Y
from adapters_tests.tools import (
    Crash,
    CrashAt,
    assert_close,
    by_path,
    classifier,
    identity,
    points,
    same_bits,
)
from adapters_tests.zoo import function

pytestmark = [pytest.mark.backend("linen", "nnx"), pytest.mark.filterwarnings("error::UserWarning")]

SIZES = {"data": 2, "model": 2}
FIT = {"batch_size": 8, "epochs": 2, "verbose": 0}
ROWS, CLASSES = points(16)


def mesh_of(kind):
    return jax.make_mesh((2, 2), tuple(SIZES), (kind,) * 2)


def model_of(module, **options):
    return adapters.Model(module, "crossentropy", None, optax.adam(0.01), **options)


def on_one_device(tree):
    return [leaf.addressable_data(0).shape for leaf in jax.tree.leaves(tree)]


def outcome(model, x=X, y=Y, **options):
    history = model.fit(x, y, **FIT | options).history
    return history, jax.device_get(jax.tree.leaves(model.params))


@functools.cache
def unsplit(kind):
    return outcome(model_of(Linen() if kind == "linen" else NNX((None, None))))


def linen():
    return model_of(Linen(), sharding=SIZES)


def linen_logical():
    with nn.logical_axis_rules(RULES):
        return model_of(Linen(logical=True), sharding=SIZES)


def nnx_automatic():
    with jax.set_mesh(mesh_of(AxisType.Auto)):
        module = NNX()
    return model_of(module)


def nnx_explicit():
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        return model_of(NNX())


def nnx_logical():
    with jax.set_mesh(mesh := mesh_of(AxisType.Auto)), nn.logical_axis_rules(RULES):
        return model_of(NNX(("narrow", "wide")), sharding=mesh)


@pytest.mark.parametrize(
    "make",
    [
        linen_logical,
        *(
            pytest.param(f, marks=pytest.mark.costly)
            for f in (linen, nnx_explicit, nnx_automatic, nnx_logical)
        ),
    ],
)
def test_an_annotated_transformer_lies_as_it_says_ends_like_one_device_and_resumes(make, tmp_path):
    model = make()
    unbroken = outcome(model)
    assert_close(unbroken, unsplit(make.__name__.partition("_")[0]), 1e-4)
    for tree in (model.params, model.opt_state[0].mu, model.opt_state[0].nu):
        assert on_one_device([tree[name] for name in ("qkv", "up", "down")]) == [
            (8, 12),
            (8, 16),
            (16, 8),
        ]
    saving = {"checkpoint_dir": tmp_path, "checkpoint_every": 4}
    with pytest.raises(Crash):
        outcome(make(), callbacks=[CrashAt(1, 1)], **saving)
    assert same_bits(outcome(resumed := make(), **saving), unbroken)
    assert on_one_device(resumed.opt_state[0].mu["up"]) == [(8, 16)]


def dense(*axes, size=4):
    return nn.Dense(size, kernel_init=nn.with_partitioning(DRAW, axes))


@pytest.mark.costly
def test_a_rule_comes_before_an_annotation_and_wrappers_keep_the_annotations():
    tuned = adapters.lora(dense(None, "model"), "kernel/value", rank=2)
    module = adapters.chain(a=tuned, b=dense(None, "model"), c=dense(None, "model"))
    model = model_of(module, sharding=(SIZES, {"c/kernel": jax.P("model")}))
    model.init(ROWS)
    kernels = [model.params[stage]["kernel"] for stage in "abc"]
    assert on_one_device(kernels) == [(4, 2), (4, 2), (2, 4)]


@pytest.mark.costly
@pytest.mark.parametrize(
    ("module", "sharding", "message", "shape"),
    [
        (
            dense(None, "model"),
            "data",
            r"'kernel/value' over 'model', but the mesh \{'data': 4\}|"
            r"some arrays over 'model', but the mesh \{'data': 4\}",
            (4, 4),
        ),
        (dense("model", "tensor"), SIZES, "over 'tensor', .* has no such axis", (2, 4)),
        (dense("data", "model", size=3), SIZES, r"shape \(4, 3\) into \(2, 2\) parts", (2, 3)),
    ],
)
def test_an_annotation_that_cannot_hold_is_explained_once(module, sharding, message, shape):
    model = model_of(module, sharding=sharding)
    with pytest.warns(UserWarning, match=message) as told:
        result = outcome(model, ROWS, CLASSES)
    assert len(told) == 1 and on_one_device(model.params["kernel"]) == [shape]
    assert_close(result, outcome(model_of(module), ROWS, CLASSES))


@pytest.mark.costly
def test_logical_names_without_rules_are_explained():
    with pytest.warns(UserWarning, match=r"over 'narrow', 'wide'.*logical_axis_rules"):
        model_of(Linen(logical=True), sharding=SIZES).init(X)


def constrained(axis, seen):
    def module(params, x):
        h = jax.lax.with_sharding_constraint(x @ params, jax.P(None, axis))
        jax.debug.inspect_array_sharding(h, callback=lambda s: seen.add(s.shard_shape(h.shape)[1]))
        return h

    return module


def test_a_constraint_in_a_module_holds_and_one_on_a_missing_axis_is_explained():
    seen, params = set(), np.eye(4, dtype="f4")
    model = model_of(constrained("model", seen), params=params, sharding=SIZES)
    assert_close(model.predict(ROWS), ROWS)
    assert seen == {2}
    with pytest.raises(ValueError, match=r"over 'tensor', but the mesh .* sharding=\{'data': 4, "):
        model_of(constrained("tensor", seen), params=params, sharding=SIZES).fit(ROWS, CLASSES)


def test_preprocess_may_constrain_its_batch():
    def shifted(batch):
        return batch._replace(y=jax.lax.with_sharding_constraint(batch.y + 1, jax.P("data")))

    model = identity("crossentropy", preprocess=shifted, sharding=SIZES)
    expected = identity("crossentropy").evaluate(ROWS, CLASSES + 1, verbose=0)
    assert_close(model.evaluate(ROWS, CLASSES, verbose=0), expected)


def explicitly(params, x):
    """Automatic axes refuse `out_sharding`, and explicit ones need it for the last matmul."""
    h = jnp.dot(x, params["up"], out_sharding=jax.P("data", "model"))
    adapters.add_metric("size", jnp.abs(h).mean())
    return jnp.dot(jnp.tanh(h), params["down"], out_sharding=jax.P("data"))


def test_a_module_written_for_explicit_axes_trains_and_serves(tmp_path):
    def init(rng, x):
        up = jax.random.normal(rng, (4, 8), out_sharding=jax.P(None, "model"))
        return {"up": up, "down": jax.sharding.reshard(up.T[:, :3], jax.P("model"))}

    def plain(params, x):
        adapters.add_metric("size", jnp.abs(h := x @ params["up"]).mean())
        return jnp.tanh(h) @ params["down"]

    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        model = model_of((init, explicitly))
        model.init(ROWS)
        first = jax.device_get(model.params)
        result = outcome(model, ROWS, CLASSES)
        assert on_one_device(model.opt_state[0].mu) == [(4, 3), (4, 4)]
        at_home = explicitly(model.params, jnp.asarray(ROWS))
        halved = model_of(explicitly, params=model.params, precision="bfloat16", remat=True)
        assert_close(halved.predict(ROWS), at_home, 0.1)
        model.export(tmp_path / "f")
        with pytest.raises(ValueError, match="drop_remainder=True"):
            model.fit(ROWS[:11], CLASSES[:11], **FIT)
    assert_close(result, outcome(model_of(plain, params=first), ROWS, CLASSES))
    served = jax.export.deserialize(bytearray((tmp_path / "f").read_bytes()))
    assert_close(served.call(ROWS[:3]), np.asarray(at_home)[:3])


@pytest.mark.parametrize(
    "kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.costly)], ids=str
)
def test_every_call_works_under_the_users_mesh_and_their_code_still_sees_it(kind, tmp_path):
    def everything(model, folder):
        seen = []

        def look(*_):
            seen.append(float((model.params["out"]["bias"] * jnp.arange(3)).sum()))

        x, hook = jnp.asarray(ROWS), LambdaCallback(on_epoch_end=look)
        fitted = outcome(model, x, CLASSES, callbacks=[hook], checkpoint_dir=folder / "run")
        model.params = jax.tree.map(lambda leaf: leaf * 2, model.params)
        model.save(folder / "saved")
        model.load(folder / "saved")
        model.summary(x)
        results = model.evaluate(x, CLASSES, verbose=0), model.predict_on_batch(x[:5])
        return fitted, seen, results, jax.device_get(copy.deepcopy(model).to_module()(x))

    expected = everything(classifier(function), tmp_path / "plain")
    made_before = classifier(function)
    with jax.set_mesh(mesh := mesh_of(kind)):
        assert_close(everything(made_before, tmp_path / "meshed"), expected)
        assert jax.sharding.get_abstract_mesh() == mesh.abstract_mesh
    assert len(made_before.params["out"]["bias"].devices()) == 4


def test_a_loss_with_a_constant_that_has_explicit_axes_is_right_and_says_what_that_costs():
    def fit(weights):
        def loss(y_pred):
            return ((y_pred * weights) ** 2).mean(-1)

        return outcome(adapters.Model(adapters.nn.Linear(3), loss, None, "sgd"), ROWS, None)

    with jax.set_mesh(mesh_of(AxisType.Explicit)), pytest.warns(UserWarning, match="with NumPy"):
        result = fit(jnp.arange(3.0))
    assert_close(result, fit(np.arange(3.0)))


def test_an_abstract_nnx_module_is_filled_as_it_is_annotated():
    with jax.set_mesh(mesh := mesh_of(AxisType.Auto)):
        module = nnx.eval_shape(NNX)
    model = model_of(module, sharding=mesh)
    model.load_weights(by_path(jax.device_get(model_of(NNX((None, None))).params)))
    assert on_one_device([model.params["up"], model.params["down"]]) == [(8, 16), (16, 8)]


def test_a_loader_runs_under_the_users_mesh():
    def loader():
        yield from jax.device_put([(ROWS[:8], CLASSES[:8]), (ROWS[8:], CLASSES[8:])], jax.P("data"))

    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        logs = identity("crossentropy").evaluate(loader, verbose=0)
    assert_close(logs, identity("crossentropy").evaluate(ROWS, CLASSES, verbose=0))


def test_arrays_that_are_given_split_stay_split():
    split = NamedSharding(mesh_of(AxisType.Auto), jax.P("model"))
    params = jax.device_put(np.ones((4, 3), "f4"), split)
    model = model_of(lambda params, x: x @ params, params=params)
    model.fit(ROWS, CLASSES, **FIT)
    assert on_one_device([model.params, model.opt_state[0].mu]) == [(2, 3)] * 2
