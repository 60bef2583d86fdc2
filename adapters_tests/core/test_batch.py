import jax
import numpy as np
import pytest

from adapters import Batch, chain
from adapters_tests.tools import identity


def call_with(f, x):
    """A stage of a chain gets the output of the one before as a module gets `x`."""
    return chain(give=lambda: x, take=f).apply(None, None, False, jax.random.key(0))().preds


def two(image, mask=None):
    return image, mask


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (two, 1, (1, None)),
        (two, (1, 2), (1, 2)),
        (two, {"mask": 2, "image": 1}, (1, 2)),
        (two, [1, 2], ([1, 2], None)),
        (lambda a, b: a - b, [3, 1], 2),
        (lambda pair: pair.y, Batch(1, 2), 2),
        (lambda features: features["a"], {"a": 1}, 1),
        (lambda a, **rest: rest, {"a": 1, "b": 2}, {"b": 2}),
        (lambda *args, **kwargs: args, {"a": 1}, ({"a": 1},)),
    ],
)
def test_inputs_become_arguments(f, x, expected):
    assert call_with(f, x) == expected


def test_a_key_that_matches_nothing_is_named():
    with pytest.raises(ValueError, match=r"'maks'.*Did you mean 'mask'"):
        call_with(two, {"image": 1, "maks": 2})
    with pytest.raises(ValueError, match=r"'imgae'.*Did you mean 'image'.*Passed whole"):
        call_with(lambda image: image + 1, {"imgae": 1})


def test_a_batch_has_one_to_three_parts():
    x, model = np.ones((2, 1), "float32"), identity("mse")
    assert identity().predict(iter([{"x": x}])).tolist() == x.tolist()
    assert model.evaluate(iter([[x, 3 * x]]), verbose=0)["loss"] == 4
    with pytest.raises(ValueError, match="has 4 parts"):
        model.evaluate(iter([(x, x, x, x)]), verbose=0)
