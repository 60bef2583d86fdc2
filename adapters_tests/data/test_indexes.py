"""The index of a pandas frame: no feature, and no reason to pair the wrong rows."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import adapters
from adapters_tests.tools import identity, linear, points

X, _ = points(12)
T = X.sum(1)
STORED = "__index_level_0__"
COLUMNS = dict(zip("abcd", X.T, strict=True))
ORDER = np.random.default_rng(0).permutation(12)
INDEXES = {
    "numbers": pd.RangeIndex(12),
    "text": pd.Index(list("abcdefghijkl")),
    "mixed": pd.Index([*"abcdef", *range(5), None]),
    "dates": pd.date_range("2020", periods=12),
    "levels": pd.MultiIndex.from_product([list("abc"), range(4)]),
}


def loss(x, y, **options):
    return linear("mae").evaluate(x, y, verbose=0, **options)["loss"]


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame])
def test_a_stored_index_is_no_feature(kind):
    frame = kind({STORED: np.arange(12), **COLUMNS, "__index_level_1__": list("abcdefghijkl")})
    assert (identity().predict(frame) == X).all()
    assert (identity().predict(iter([frame])) == X).all()


def test_nor_is_it_an_input_in_a_dict():
    data = {"x": X, "label": T, STORED: np.arange(12)}
    assert loss(data, None) == loss([data, data], None) == pytest.approx(0, abs=1e-6)


def test_a_model_that_was_trained_on_it_still_reads_it(tmp_path):
    frame, loaded = pd.DataFrame({"a": T, STORED: np.arange(12.0)}), identity()
    model = adapters.Model(lambda x, __index_level_0__=None: x)  # It asks for the index.
    model.init(frame)
    model.save(tmp_path / "f")
    loaded.load(tmp_path / "f")
    assert (loaded.predict(frame) == frame.to_numpy("float32")).all()


@pytest.mark.parametrize("name", INDEXES)
def test_one_index_in_two_orders_is_refused(name):
    x, y = pd.DataFrame(X, INDEXES[name]).iloc[ORDER], pd.Series(T, INDEXES[name])
    with pytest.raises(ValueError, match=r"y\.loc\[x\.index\].*y\.to_numpy\(\)"):
        loss(x, y)
    assert loss(x, y.loc[x.index]) == pytest.approx(0, abs=1e-6)
    assert loss(x, y.to_numpy()) == pytest.approx(abs(T[ORDER] - T).mean())


def test_duplicates_cannot_be_paired_by_loc():
    index = np.arange(12) // 2
    with pytest.raises(ValueError, match="an index of its own"):
        loss(pd.DataFrame(X, index), pd.Series(T, index[::-1]))


@pytest.mark.parametrize(
    ("of_x", "of_y"),
    [
        (ORDER, ORDER),
        (ORDER // 2, ORDER // 2),
        (ORDER, np.arange(12) + 1),
        (ORDER // 2, np.minimum(np.arange(12), 5)),
        (INDEXES["dates"], INDEXES["numbers"]),
        (INDEXES["levels"], INDEXES["text"]),
    ],
)
def test_equal_and_unrelated_indexes_are_paired_by_position(of_x, of_y):
    assert loss(pd.DataFrame(X, of_x), pd.Series(T, of_y)) == pytest.approx(0, abs=1e-6)


def test_every_pandas_object_is_compared():
    frame, other = pd.DataFrame(COLUMNS), pd.Series(T, ORDER)
    with pytest.raises(ValueError, match=r"sample_weight\.loc\[x\.index\]"):
        loss(frame.assign(t=T), "t", sample_weight=abs(other))
    with pytest.raises(ValueError, match=r"x\['b'\]\.loc\[x\['a'\]\.index\]"):
        adapters.Model(lambda a, b: a + b).predict({"a": frame.a, "b": other})
    with pytest.raises(ValueError, match="different orders"):
        linear().fit(X, T, validation_data=(frame, other.to_frame()), verbose=0)
