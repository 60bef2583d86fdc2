"""NNX's other kinds of variable, its views, and its bridge from linen."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import adapters
from adapters_tests.backends.calls import X, assert_close, run
from adapters_tests.calling.probes import in_both_modes, model_of
from adapters_tests.tools import ROOT, same_bits
from adapters_tests.zoo import nnx as zoo

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LABELS = np.arange(6) % 3


def test_set_view_decides_the_mode_except_in_a_frozen_part():
    def set_view(self, deterministic=None):
        self.noisy = not deterministic

    def inner(self, x):
        return 0 * self.dense(x) + self.noisy

    part = {"call": inner, "set_view": set_view, "noisy": False}
    module = zoo.custom(lambda self, x: 0 * self.dense(x) + self.inner(x), part)
    assert in_both_modes(module) == (1, 0)
    assert in_both_modes(module, freeze="inner") == (0, 0)


def test_a_frozen_teacher_in_eval_mode_stays_in_it():
    net = nnx.Sequential(zoo.classifier(0.5), nnx.Linear(3, 3, rngs=nnx.Rngs(0)))
    net.layers[0].eval()
    model = model_of(net, "mse", freeze="layers/0")
    assert model.train_on_batch(X, net(X))["loss"] < 1e-12


class Normed(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        return linen.Dropout(0.5)(linen.BatchNorm(not train)(x), deterministic=not train)


@pytest.mark.parametrize("nested", [False, True])
def test_linen_behind_the_bridge_gets_its_mode(nested):
    net = nnx.bridge.ToNNX(Normed(), rngs=nnx.Rngs(0)).lazy_init(X)
    net = nnx.Sequential(net) if nested else net
    out = run(net, X)
    assert (out.preds == 0).any()
    assert_close(jax.tree.leaves(out.states)[0], 0.01 * X.mean(0))
    assert_close(run(net, X, training=False).preds, net(X))


def test_attention_needs_no_decode_and_rngs_may_be_a_plain_key():
    attention, x = nnx.MultiHeadAttention(2, 4, rngs=nnx.Rngs(0)), X[None]
    assert_close(run(attention, x).preds, attention(x, decode=False))

    def typed(self, x, *, rngs: jax.Array):
        return jax.random.normal(rngs, x.shape)

    untyped = zoo.custom(lambda self, x, rngs: typed(self, x, rngs=rngs))
    assert run(zoo.custom(typed), X).preds.std() > 0.5
    assert adapters.Model(untyped, inject={"rngs": "rng"}).predict(X).std() > 0.5
    with pytest.raises(TypeError, match=r"inject=\{'rngs': 'rng'\}"):
        run(untyped, X)


def of_kind(kind, module):
    """The module with hijax or reference variables, as this version of Flax spells that."""
    if convert := getattr(nnx, "with_vars", None) or getattr(nnx, "vars_as", None):
        return convert(module, **{kind: True})
    if hasattr(nnx, "as_hijax_vars"):
        return getattr(nnx, f"as_{kind}_vars")(module)
    if kind == "hijax":
        pytest.skip("Flax has no hijax variables before 0.12.1.")
    return nnx.to_refs(module)


def is_of_kind(variable, kind):
    older = {"hijax": "is_hijax", "ref": "has_ref"}[kind]
    return getattr(variable, kind if hasattr(variable, kind) else older, False)


@pytest.mark.parametrize("kind", ["hijax", "ref"])
def test_variables_that_change_in_place_train_like_ordinary_ones(kind):
    special = of_kind(kind, zoo.classifier(0.5))
    models = [model_of(net, "crossentropy") for net in (special, zoo.classifier(0.5))]
    for model in models:
        model.train_on_batch(X, LABELS)
    assert same_bits(*((model.params, model.states) for model in models))
    assert_close(special.out.kernel[...], zoo.classifier().out.kernel[...])
    back = models[0].to_module()
    assert is_of_kind(back.out.kernel, kind)
    assert not is_of_kind(models[1].to_module().out.kernel, kind)
    assert_close(back(X), models[1].predict(X))


@pytest.mark.parametrize("load", ["load", "load_weights"])
def test_a_save_of_the_first_format_which_has_no_hijax_variables_opens(load):
    first = of_kind("hijax", nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    net = nnx.Sequential(first, nnx.Linear(4, 1, rngs=nnx.Rngs(1)))
    model = model_of(net, "mse", optax.adam(0.1), ema=0.5)
    path = ROOT / "adapters_tests" / "fixtures" / "v1-nnx-hijax.safetensors"
    getattr(model, load)(path)
    kernel, bias = (load_file(path)[f"ema_params/layers/1/{name}"] for name in ("kernel", "bias"))
    assert_close(model.predict(X), first(X) @ kernel + bias)
    model.train_on_batch(X, X[:, :1])
    assert model.params["layers"][0]["bias"].all()


class Loss(nnx.Variable):
    pass


@pytest.mark.parametrize("called_before", [False, True])
@pytest.mark.parametrize("sown", [False, True])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_loss_variable_joins_the_loss(called_before, sown):
    def call(self, x):
        value = ((self.dense.bias[...] - 1) ** 2).sum()
        self.sow(Loss, "kl", value) if sown else setattr(self, "kl", Loss(value))
        return x

    module = zoo.custom(call)
    if called_before:
        module(X)
    model = model_of(module, None)
    assert model.train_on_batch(X) == {"loss": 4, "kl": 4}
    assert_close(model.params["dense"]["bias"], np.full(4, 0.2))


def test_a_variable_that_a_call_makes_is_refused_if_the_next_call_would_read_it():
    def keeps(self, x):
        self.last = nnx.Variable(x.sum())
        return x

    def counts(self, x):
        if not hasattr(self, "calls"):
            self.calls = nnx.Variable(jnp.zeros(()))
        self.calls[...] += 1
        return x * self.calls[...]

    assert_close(run(zoo.custom(keeps), X).preds, X)
    with pytest.raises(ValueError, match=r"made 'calls' during a call.*__init__"):
        run(zoo.custom(counts), X)
    assert_close(adapters.Model(zoo.custom(counts), allow="lost_state").predict(X), X)


def test_a_loss_that_is_kept_as_an_intermediate_is_refused():
    def call(self, x):
        self.balance_loss = nnx.Intermediate(x.sum())
        return self.dense(x)

    with pytest.raises(ValueError, match=r"'balance_loss'.*not added to the loss"):
        model_of(zoo.custom(call)).train_on_batch(X)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_bare_array_beside_params_is_a_constant():
    def call(self, x):
        self.seen = self.seen + x.mean()
        return self.dense(x) * self.gain * jax.lax.stop_gradient(self.table) * (self.mask > 0)

    module = zoo.custom(call, **{name: jnp.ones(4) for name in ("seen", "gain", "table", "mask")})
    (model := model_of(module)).train_on_batch(X)
    assert same_bits(model.states["gain"], jnp.ones(4))


class Bare(nnx.Module):
    def __init__(self):
        self.w, self.calls = jnp.ones(4), jnp.zeros(())

    def __call__(self, x):
        self.calls += 1
        return x * self.w


def test_a_module_of_bare_arrays_trains_and_loads_with_or_without_an_optimizer(tmp_path):
    model, serving = model_of(Bare()), adapters.Model(Bare())
    model.train_on_batch(X)
    assert_close((model.params, model.states), ({"w": 1 - 0.1 * X.mean(0) / 4}, {"calls": 1}))
    model.save(tmp_path / "trained")
    serving.load(tmp_path / "trained")
    serving.save(tmp_path / "served")
    for load in ("load", "load_weights"):
        again = model_of(Bare(), optimizer=optax.adam(0.1))
        getattr(again, load)(tmp_path / "served")
        assert same_bits(again.params, model.params)
    assert same_bits(serving.predict(X), model.predict(X))


def test_stages_that_share_a_layer_keep_sharing_it():
    shared = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    chained = model_of(adapters.chain(a=nnx.Sequential(shared, jnp.tanh), b=shared))
    whole = model_of(nnx.Sequential(shared, jnp.tanh, shared))
    for model in (chained, whole):
        model.train_on_batch(X)
    assert_close(chained.predict(X), whole.predict(X))
