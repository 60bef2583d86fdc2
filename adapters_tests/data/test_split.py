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


def fit(loss, outputs, y, validation_split=0.25, **options):
    def module(params, x):
        return dict.fromkeys(loss, x @ params) if isinstance(loss, dict) else x @ params

    params = np.ones((4, outputs), np.float32)
    model = adapters.Model(module, loss, optimizer=optax.sgd(0.1), params=params)
    options |= {"validation_split": validation_split, "batch_size": 10, "epochs": 2}
    return model.fit(X, y, verbose=0, **options).history


@pytest.mark.parametrize(
    ("loss", "outputs", "y", "label"),
    [
        ("crossentropy", 3, SORTED, "2"),
        ("binary_crossentropy", 1, SORTED // 2, "1"),
        pytest.param("crossentropy", 3, np.eye(3, dtype=int)[SORTED], r"\[0, 0, 1\]", marks=costly),
        pytest.param(own_loss, 3, SORTED, "2", marks=costly),
        pytest.param(
            dict.fromkeys("ab", "crossentropy"),
            *(3, {"a": MIXED, "b": SORTED}, "2 for 'b'"),
            marks=costly,
        ),
    ],
)
def test_one_class_warns_once(loss, outputs, y, label):
    with pytest.warns(UserWarning, match=f"last 10 rows.* label {label}, .*stratify") as seen:
        fit(loss, outputs, y)
    assert len(seen) == 1 and seen[0].filename == __file__


@costly
def test_rows_without_weight_are_no_second_class():
    y = np.append(SORTED[:-1], 0)
    with pytest.warns(UserWarning, match="all have the label 2"):
        fit("crossentropy", 3, y, sample_weight=np.arange(40) < 39)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("loss", "outputs", "y", "fraction"),
    [
        ("crossentropy", 3, MIXED, 0.25),
        ("mse", 1, SORTED, 0.25),
        pytest.param("crossentropy", 3, SORTED, 0.025, marks=costly, id="one row"),
        pytest.param("binary_crossentropy", 1, np.ones(40), 0.25, marks=costly, id="all alike"),
    ],
)
def test_other_runs_do_not(loss, outputs, y, fraction):
    assert np.isfinite(fit(loss, outputs, y, fraction)["val_loss"]).all()
