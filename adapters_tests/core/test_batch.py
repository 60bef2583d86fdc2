import pytest

from adapters import Batch
from adapters._core.batch import as_batch, call_with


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
    assert call_with(f, None, x) == expected


def test_a_key_that_matches_nothing_is_named():
    with pytest.raises(ValueError, match=r"'maks'.*Did you mean 'mask'"):
        call_with(two, None, {"image": 1, "maks": 2})
    with pytest.raises(ValueError, match=r"'imgae'.*Did you mean 'image'.*Passed whole"):
        call_with(lambda image: image + 1, None, {"imgae": 1})


def test_a_batch_has_one_to_three_parts():
    assert as_batch({"a": 1}) == Batch({"a": 1})
    assert as_batch([1, 2]) == Batch(1, 2, None)
    with pytest.raises(ValueError, match="has 4 parts"):
        as_batch((1, 2, 3, 4))
