"""Methods, constants, keys and labels reach a module of any backend."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adapters
from adapters_tests.calling.probes import X, Y, dense, in_both_modes, model_of, signal
from adapters_tests.tools import assert_close, same_bits
from adapters_tests.zoo import function

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def plain(self, x):
    return self.dense(x)


def doubled(self, z, train=False):
    return self.dense(z[..., :4]) * (3 if train else 2)


@pytest.mark.costly
def test_another_method_predicts_with_the_same_weights(family):
    model = model_of(family.custom(plain, doubled=doubled), "mse")
    wide = np.hstack([X, X])
    for _ in range(2):
        model.train_on_batch(X, Y)
        assert_close(model.predict(wide, method="doubled"), 2 * dense(model, X))
    with pytest.raises(ValueError, match=r"no (method|function) 'doubld'. Did you mean 'doubled'"):
        model.predict(X, method="doubld")


def test_a_method_is_the_forward_pass_by_name_or_bound(family):
    module = family.custom(plain, doubled=doubled)
    forms = [(module, {"method": "doubled"})]
    forms += [(module.doubled, {})] if hasattr(module, "doubled") else []
    for given, options in forms:
        model = model_of(given, **options)
        model.init(X)
        expected = 3 * dense(model, X).mean()
        assert model.train_on_batch(X)["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.costly
def test_partial_binds_constants_and_shared_arrays(family):
    def call(self, x, table, shift, *, square):
        return self.dense(x) @ table + (shift**2 if square else shift)

    table = Y.T
    module, constants = family.custom(call), {"table": table, "square": True}
    if not callable(module):  # Haiku's constants are bound before it is transformed.
        module = family.custom(lambda self, x, shift: call(self, x, shift=shift, **constants))
    model = model_of(functools.partial(module, **constants) if callable(module) else module)
    model.train_on_batch((X, X[:, :1]))
    assert_close(model.predict((X, X[:, :1])), dense(model, X) @ table + X[:, :1] ** 2)
    assert not isinstance(model.to_module(), functools.partial)


@pytest.mark.costly
@pytest.mark.jax_only
def test_each_key_argument_gets_noise_of_its_own(family):
    def call(self, x, z_rng, *, noise_key, z):
        draws = (jax.random.normal(key, x.shape) for key in (z_rng, noise_key, z))
        return jnp.stack([signal(self, x, draw) for draw in draws], -1)

    model = model_of(family.custom(call), inject={"z": "rng"})
    first, other = model.predict(X), model.predict(X, seed=1)
    assert len(np.unique([first, other])) == 2 * first.size
    assert same_bits(model.predict(X, seed=1), other) and same_bits(model.predict(X), first)


@pytest.mark.costly
def test_the_labels_reach_a_module_that_asks(family):
    def call(self, x, *, y_true=None):
        return signal(self, x, -1.0 if y_true is None else y_true + 2)

    model = model_of(family.custom(call), "mse")
    assert model.train_on_batch(X, Y)["loss"] == pytest.approx(4)
    assert model.test_on_batch(X, Y)["loss"] == pytest.approx(4)
    assert (model.predict(X) == -1).all()


def test_an_input_may_be_keyword_only(family):
    def call(self, *, inputs, train):
        return signal(self, inputs, 1.0 * train)

    assert in_both_modes(family.custom(call)) == (1, 0)


def test_inputs_keep_what_they_fill():
    def f(x, mask_key, targets, bias=None, labels=None, dropout_rng=None):
        assert bias is labels is dropout_rng is None
        return x + mask_key + targets

    model = adapters.Model(f, "mse")
    assert_close(model.predict((X, X, X)), 3 * X)
    assert_close(model.predict({"x": X, "mask_key": X, "targets": Y}), 2 * X + Y)
    assert model.test_on_batch((X, X, X), 3 * X)["loss"] == pytest.approx(0, abs=1e-10)


@pytest.mark.parametrize(
    ("f", "options"),
    [
        (lambda x, targets, extra=None: x + targets, {}),
        (lambda labels, x: x + labels, {}),
        (lambda x, gold=None: x + gold, {"inject": {"gold": "y_true"}}),
        (adapters.chain(body=lambda x: x, head=lambda h, y_true: h + y_true), {}),
        (adapters.chain(body=lambda x, targets: x + targets, head=lambda h, y_true: h), {}),
    ],
)
def test_labels_by_any_name_and_in_any_stage(f, options):
    model = adapters.Model(f, "mse", **options)
    assert model.evaluate(X, Y, verbose=0)["loss"] == pytest.approx((X**2).mean())
    assert "(6, 4)" in model.summary(X, y=Y)
    with pytest.raises(TypeError, match=r"takes the labels as .* part of x"):
        model.predict(X)


def test_a_frame_need_not_hold_the_input_that_the_labels_fill():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcd"))
    model = adapters.Model(lambda x, targets: x + targets, "mse")
    assert model.test_on_batch(frame, Y)["loss"] == pytest.approx((X**2).mean())


def test_someone_elses_adapter_gets_constants_injections_and_methods():
    class Scaling(adapters.Adapter):
        def __init__(self, sign=1):
            self.sign = sign

        def init(self, rng):
            return self.apply(None, None, False, rng)

        def apply(self, params, states, training, rng):
            def call(x, quiet):
                return adapters.OutputStates(self.sign * x * (2 if quiet else 5), None, None)

            return call

    class WithMethods(Scaling):
        def with_method(self, name):
            return WithMethods(-1)

        def input_signature(self):
            return inspect.signature(lambda x, quiet: None)

    inject = {"quiet": "deterministic"}
    assert_close(adapters.Model(Scaling(), inject=inject).predict(X), 2 * X)
    model = adapters.Model(WithMethods(), inject=inject)
    assert_close([model.predict(X), model.predict(X, method="m")], [2 * X, -2 * X])
    with pytest.raises(TypeError, match=r"with_method\(name\)"):
        adapters.Model(Scaling(), method="m")


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"method": 3}, TypeError, "name of a method"),
        ({"inject": ["noisy"]}, TypeError, "takes a dict"),
        ({"inject": {"noisy": "trainig"}}, ValueError, "Did you mean 'training'"),
        ({"inject": {"nosy": "training"}}, ValueError, "'nosy', which is neither"),
        ({"inference": "dens"}, ValueError, "matches no layer. Did you mean 'dense'"),
        ({"inference": [1]}, TypeError, "takes a glob"),
    ],
)
def test_a_wish_that_cannot_be_met_is_named(options, error, text):
    with pytest.raises(error, match=text):
        model_of(function.custom(plain, noisy=True), **options).init(X)


def test_a_call_that_cannot_be_made_is_named():
    module = function.custom(plain, doubled=doubled)
    with pytest.raises(TypeError, match=r"partial binds does not fit.*'scale'"):
        adapters.Model(functools.partial(module, scale=2))
    with pytest.raises(TypeError, match="bound method 'doubled' and also method="):
        adapters.Model(module.doubled, method="doubled")
    for without_methods in (lambda x: x, adapters.chain(only=module)):
        with pytest.raises(TypeError, match="has no methods"):
            adapters.Model(without_methods, method="doubled")
    with pytest.raises(RuntimeError, match=r"no weights yet.*model\.init"):
        adapters.Model(adapters.nn.Linear(2)).predict(X, method="call")


def test_a_jax_partial_trains_alone_and_is_a_constant_in_a_chain():
    f = jax.tree_util.Partial(lambda w, x: x @ w, jnp.eye(4))
    model = model_of(f, "mse")
    model.train_on_batch(X, Y)
    assert_close(model.to_module().args[0], np.eye(4) - 0.1 * 2 * X.T @ (X - Y) / Y.size)
    assert adapters.Model(adapters.chain(fixed=f)).params is None
