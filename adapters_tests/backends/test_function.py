import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.example_libraries import stax

import adapters
from adapters import OutputStates
from adapters_tests.backends.calls import KEY, X, assert_close, run, start, with_weights
from adapters_tests.zoo.function import linear


def counter(x, state):
    return OutputStates(x, None, {"n": 0 if state is None else state["n"] + 1})


def test_a_plain_function_has_no_weights():
    assert_close(run(jnp.tanh, X), OutputStates(np.tanh(X), None, None))
    assert_close(run(jax.jit(jax.nn.relu), X).preds, np.maximum(X, 0))


def test_given_params_reach_the_function_wherever_it_takes_them():
    for f in (linear, lambda x, params: linear(params, x)):
        assert_close(adapters.Model(f, params={"w": X[:4]}).predict(X), X @ X[:4])


@pytest.mark.parametrize("f", [linear, lambda params, x: jnp.dot(x, params)])
def test_missing_params_are_asked_for(f):
    with pytest.raises(ValueError, match=r"none were given.*params="):
        start(f, X)


def test_params_that_no_argument_takes_are_refused():
    with pytest.raises(TypeError, match="no argument called 'params'"):
        adapters.Model(lambda a, x: x @ a, params=X[:4])


def test_states_that_the_function_makes_are_not_known_before_init():
    def f(params, x, state):
        return counter(linear(params, x), state)

    adapter = with_weights(f, {"w": X[:4]})
    assert adapter.initial_weights() is None
    assert run(adapter, X).states == {"n": 1}


def test_writing_into_the_arguments_changes_nothing_outside():
    def f(x, states):
        states["n"] += 1
        return OutputStates(x, None, states)

    pair = (lambda key: OutputStates(None, None, {"n": 0}), lambda _, x, states: f(x, states))
    for module in (with_weights(f, states={"n": 0}), pair):
        adapter, params, states = start(module, X)
        assert adapter.apply(params, states, True, KEY)(X).states == {"n": 1}
        assert states == {"n": 0}


def test_states_that_change_structure_are_refused():
    with pytest.raises(ValueError, match="must keep the structure"):
        run(lambda x, states: OutputStates(x, None, [*(states or []), x]), X)


def test_stax_matches_its_own_calls_and_gets_a_key():
    init, apply = stax.serial(stax.Dense(3), stax.Relu)
    preds, params, _ = run((init, apply), X)
    assert_close(params, jax.jit(lambda: init(KEY, X.shape)[1])())
    assert_close(preds, apply(params, X))
    assert set(np.unique(run(stax.Dropout(0.5), jnp.ones((6, 64))).preds)) == {0, 2}


class Holder:
    def __init__(self, held):
        self.held = held

    def __call__(self, x):
        return x


class Slotted:
    __slots__ = ("held",)
    __init__, __call__ = Holder.__init__, Holder.__call__


@pytest.mark.parametrize(
    "hiding",
    [
        Holder(X),
        Slotted(X),
        Holder({"layers": [types.SimpleNamespace(w=jnp.ones(2))]}),
        Holder(X).__call__,
        functools.partial(Holder(X)),
        jax.jit(Holder(X)),
    ],
)
def test_an_object_that_holds_arrays_does_not_pass_as_a_function(hiding):
    with pytest.raises(TypeError, match=r"holds arrays.*register_adapter"):
        adapters.adapt(hiding)


def test_an_object_that_holds_only_settings_does():
    settings = Holder(0.5)
    settings.itself = settings
    assert_close(run(settings, X).preds, X)


def test_a_pair_refuses_a_method_even_if_apply_is_an_object():
    class Apply:
        def __call__(self, params, x):
            return params * x

    with pytest.raises(TypeError, match="has no methods"):
        adapters.Model((lambda rng, x: jnp.ones(()), Apply()), method="encode")


@pytest.mark.parametrize("wrong", [(), (linear,), (linear, 3), (linear,) * 3])
def test_a_tuple_must_be_two_functions(wrong):
    with pytest.raises(TypeError, match="other than a pair of functions"):
        adapters.adapt(wrong)
