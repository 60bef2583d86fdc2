"""A `validation_split` of data that is sorted by class."""

import numpy as np
import optax
import pytest

import adapters
from adapters_tests.tools import points

X, MIXED = points(40)
SORTED = np.repeat([0, 1, 2], [14, 14, 12])
costly = pytest.mark.costly


def own_loss(y_true, y_pred):
    return optax.softmax_cross_entropy_with_integer_labels(y_pred, y_true)


def model_for(loss, outputs):
    def module(params, x):
        return dict.fromkeys(loss, x @ params) if isinstance(loss, dict) else x @ params

    params = np.ones((4, outputs), np.float32)
    return adapters.Model(module, loss, optimizer=optax.sgd(0.1), params=params)


def fit(loss, outputs, y, validation_split=0.25, x=X, **options):
    options |= {"validation_split": validation_split, "batch_size": 10, "epochs": 2}
    return model_for(loss, outputs).fit(x, y, verbose=0, **options).history


@pytest.mark.parametrize(
    ("loss", "outputs", "y", "fault"),
    [
        ("crossentropy", 3, SORTED, ": all 10 validation rows have the class 2"),
        ("binary_crossentropy", 1, SORTED // 2, "have the class 1"),
        ("crossentropy", 3, np.repeat([0, 1, 2], [19, 19, 2]), "no training row has the class 2"),
        ("crossentropy", 3, np.append(MIXED[:33] % 2, [2] * 7), "no training row has the class 2"),
        ("crossentropy", 20, np.arange(40) // 2, "the class 15, 16, 17, 18, 19"),
        ("binary_crossentropy", 5, np.eye(5)[np.arange(40) // 8], "no training row .* class 4"),
        pytest.param("crossentropy", 3, np.eye(3, dtype=int)[SORTED], "class 2", marks=costly),
        pytest.param(own_loss, 3, SORTED, "class 2", marks=costly),
        pytest.param(
            dict.fromkeys("ab", "crossentropy"),
            *(3, {"a": MIXED, "b": SORTED}, "labels of 'b' .* class 2"),
            marks=costly,
        ),
    ],
)
def test_sorted_rows_are_refused(loss, outputs, y, fault):
    with pytest.raises(ValueError, match=f"{fault}.*Shuffle first.*validation_data"):
        fit(loss, outputs, y)


@costly
def test_rows_without_weight_are_no_second_class():
    y = np.append(SORTED[:-1], 0)
    with pytest.raises(ValueError, match="all 9 validation rows have the class 2"):
        fit("crossentropy", 3, y, sample_weight=np.arange(40) < 39)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("loss", "outputs", "y", "fraction"),
    [
        ("crossentropy", 3, MIXED, 0.25),
        ("mse", 1, SORTED, 0.25),
        pytest.param("crossentropy", 4, np.append(MIXED[:-1], [3]), 0.25, id="a rare class"),
        pytest.param("crossentropy", 99, np.arange(40) * 7 % 37, 0.25, id="many classes"),
        pytest.param("binary_crossentropy", 1, np.arange(40) % 20 == 5, 0.25, id="few positives"),
        pytest.param("binary_crossentropy", 1, np.linspace(0, 1, 40), 0.25, id="probabilities"),
        pytest.param("crossentropy", 3, SORTED, 0.025, marks=costly, id="one row"),
        pytest.param("binary_crossentropy", 1, np.ones(40), 0.25, marks=costly, id="all alike"),
    ],
)
def test_other_runs_are_not(loss, outputs, y, fraction):
    assert np.isfinite(fit(loss, outputs, y, fraction)["val_loss"]).all()


def test_a_name_that_comes_only_in_the_last_pages_of_a_text_is_not():
    tokens = np.random.default_rng(0).integers(0, 299, (40, 64))
    tokens[-8:, 0] = 299
    history = fit("crossentropy", 300, tokens, x=np.ones((40, 64, 4), np.float32))
    assert np.isfinite(history["val_loss"]).all()
