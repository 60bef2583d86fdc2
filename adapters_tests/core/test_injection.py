import functools
import inspect

import jax
import pytest

from adapters import adapt
from adapters import inject_dependencies as inject


def call(f, *args, **kwargs):
    """What a function returns in training, with "KEY" in the place of a key."""
    out = adapt(f).apply(None, "STATES", True, jax.random.key(0))(*args, **kwargs).preds
    return jax.tree.map(lambda leaf: "KEY" if isinstance(leaf, jax.Array) else leaf, out)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: x, 1),
        (lambda x, train=False: (x, train), (1, True)),
        (lambda x, *, is_training: (x, is_training), (1, True)),
        (lambda x, deterministic=True, inference=True: (deterministic, inference), (False, False)),
        (lambda key, x: (key, x), ("KEY", 1)),
        (lambda state, /, x, scale=2, rng=None: (state, x, scale, rng), ("STATES", 1, 2, "KEY")),
        (lambda training, *xs: (training, xs), (True, (1,))),
        (lambda x, **rest: rest, {}),
    ],
)
def test_a_function_gets_what_it_names(f, expected):
    assert call(f, 1) == expected


def test_inputs_take_key_and_state_first_and_the_caller_wins():
    assert call(lambda x, training, state: (training, state), 1, 2) == (True, 2)
    assert call(lambda x, training: training, 1, training=False) is False


def test_attentions_key_is_not_a_random_one():
    assert call(lambda query, key=None: key, 1) is None
    assert call(lambda query, key_, *, key=None: key, 1, 2) == "KEY"


def test_signatures_are_seen_through_wrappers():
    def f(x, train=False):
        return train

    class Layer:
        def __call__(self, x, train=False):
            return train

    wrapped = functools.wraps(f)(lambda *args, **kwargs: f(*args, **kwargs))
    for seen in (wrapped, functools.partial(f), Layer(), Layer().__call__):
        assert call(seen, 1) is True
    bound = functools.partial(f, train=False)
    for fixed in (bound, functools.wraps(bound)(lambda *args, **kwargs: bound(*args, **kwargs))):
        assert call(fixed, 1) is False


def test_a_signature_is_read_once(monkeypatch):
    injected = inject(lambda targets, logits: targets - logits)
    monkeypatch.delattr(inspect, "signature")
    result = injected(y_pred=1, y_true=3, step=0)
    monkeypatch.undo()
    assert result == 2


def test_keywords_get_the_rest_unless_another_signature_decides():
    assert inject(lambda labels, **rest: rest)(y_true=1, step=2) == {"step": 2}
    assert inject(lambda **got: got, lambda key: None)(rng=1, step=2) == {"key": 1}


def test_a_mistyped_name_is_never_filled_by_position():
    with pytest.raises(TypeError, match=r"'y_ture'.*Did you mean 'y_true'\? On offer: 'y_true'"):
        inject(lambda y_ture, y_pred: 0)(y_true=1, y_pred=2)


def test_a_mistyped_name_with_a_default_is_refused_if_it_misses_a_value():
    injected = inject(lambda sample_weights=None: sample_weights)
    assert injected(sample_weight=None) is None
    with pytest.raises(TypeError, match="Did you mean 'sample_weight'"):
        injected(sample_weight=1)


def test_an_input_given_twice_is_refused():
    with pytest.raises(TypeError, match="'x' both by position and by name"):
        call(lambda x: x, 1, x=2)
