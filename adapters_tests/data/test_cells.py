"""A message about a frame names the column, and shows the cell and its row."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest

import adapters
from adapters_tests.tools import identity, linear, points

X, _ = points(40)
NAMED = {"y": "price", "sample_weight": "share", "batch_size": 10, "verbose": 0}
frames = pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])


def table(make=pd.DataFrame, row=33, **cells):
    columns = dict(zip(["a", "b", "income", "d"], X.T.tolist(), strict=True))
    columns |= {"price": [0.0, 1.0] * 20, "share": [1.0] * 40}
    for name, cell in cells.items():
        if isinstance(cell, str):
            columns[name] = list(map(str, columns[name]))
        columns[name][row] = cell
    return make(columns)


def stream(frame):
    return lambda: (frame[start : start + 10] for start in range(0, 40, 10))


@pytest.fixture(scope="module")
def model():
    return linear()


@frames
@pytest.mark.parametrize(
    ("column", "part"), [("income", "x"), ("price", "y"), ("share", "sample_weight")]
)
def test_text(model, make, column, part):
    bad, cell = table(make, **{column: "#DIV/0!"}), r"holds text.*'#DIV/0!' in row"
    with pytest.raises(TypeError, match=rf"column '{column}' of {part} {cell} 33 .*na_values"):
        model.fit(bad, **NAMED)
    with pytest.raises(TypeError, match=rf"'{column}' of {part} in validation_data {cell} 33 "):
        model.fit(table(make), validation_data=bad, **NAMED)
    with pytest.raises(TypeError, match=rf"'{column}' of {part} {cell} 3 of the batch"):
        model.fit(iter([table(make)[:10], bad[30:]]), **NAMED)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("mass;age\n2;7\n1,5;8\n", {"sep": ";"}, r"'mass' .*'1,5' in row 1 .*decimal=','"),
        ("mass;age\n2;7\n1;8\n", {}, r"'2;7' in row 0 .*sep=';'"),
        ("Birds,\nmass,age\n2,7\n1,8\n", {}, r"'Birds' .*'mass' in row 0 .*skiprows"),
        ("mass\n2\n1\n", {"dtype": str}, r"Every cell reads as one.*astype\(float\)"),
        ("a,city\n1,\n2,Oslo\n", {}, r"'city' .*'Oslo' in row 1 .*Encode it"),
    ],
)
def test_the_advice_fits_the_file(text, options, message):
    with pytest.raises(TypeError, match=message):
        identity().predict(pd.read_csv(io.StringIO(text), **options))


def test_text_labels_are_told_how_to_become_numbers():
    with pytest.raises(TypeError, match=r"'cat' in row 0 .*np\.unique\(y, return_inverse"):
        identity("crossentropy").evaluate(np.eye(2), pd.Series(["cat", "dog"]))


@frames
def test_a_gap_is_shown_unless_there_is_text(make):
    with pytest.raises(TypeError, match=r"'sold' .*None in row 1 "):
        identity().predict(make({"sold": [True, None]}))
    with pytest.raises(TypeError, match=r"'n/a' in row 2 "):
        identity().predict(make({"sold": ["1", None, "n/a"]}))


@frames
def test_names_and_cells_stay_text(make):
    trick = "\x1b[2J\u202e\n"
    with pytest.raises(TypeError, match=r"\\x1b\[2J") as text:
        identity().predict(make({trick: ["1", trick * 500]}))
    with pytest.raises(adapters.NonFiniteError, match=r"\\x1b\[2J") as gap:
        linear().fit(make({trick: [np.nan], "b": [1.0], "c": [1.0], "d": [1.0]}), [0.0], verbose=0)
    assert all(str(e.value).isprintable() and len(str(e.value)) < 600 for e in (text, gap))


@frames
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"income": None}, "column 'income' of x holds nan in row 33 "),
        ({"price": -np.inf}, "column 'price' of y holds -inf in row 33 "),
        ({"b": np.inf, "d": np.nan}, "column 'b' of x holds inf in row 33 .* in 'd'"),
    ],
)
def test_what_is_not_finite(model, make, cells, message):
    bad = table(make, **cells)
    with pytest.raises(adapters.NonFiniteError, match=message):
        model.fit(bad, **NAMED)
    with pytest.raises(adapters.NonFiniteError, match=message.replace("33 ", "3 of the batch")):
        model.fit(stream(bad), **NAMED)
    titled = message.replace(" holds", " in validation_data holds")
    for data, options, expected in [
        (bad, {"validation_split": 0.25}, message),
        (table(make), {"validation_data": bad}, titled),
        (table(make), {"validation_data": stream(bad)}, titled.replace("33 ", "3 of the batch")),
    ]:
        with pytest.raises(ValueError, match=f"validation loss is .*{expected}"):
            model.fit(data, epochs=2, **NAMED, **options)


def test_the_row_is_found_in_shuffled_data_that_stays_on_the_host():
    with pytest.raises(adapters.NonFiniteError, match="'income' of x holds nan in row 33 "):
        linear(sharding="data").fit(table(income=np.nan), **NAMED)


def test_columns_that_fill_inputs_and_series_are_named():
    net = adapters.Model(
        lambda params, a, income: params * a + income,
        "mse",
        optimizer=linear().optimizer,
        params=1.0,
    )
    frame = table(income=np.nan, price=np.nan)
    with pytest.raises(adapters.NonFiniteError, match=r"'income' of x holds .*'price' of y holds"):
        net.fit(frame[["a", "income"]], frame["price"], verbose=0)


def test_gaps_that_do_no_harm_are_not_blamed(model):
    frame = table(row=32, price=np.nan, share=0.0)
    model.fit(frame, validation_split=0.25, **NAMED)
    frame.loc[35, "price"] = np.nan
    with pytest.raises(ValueError, match="'price' of y holds nan in row 35 "):
        model.fit(frame, validation_split=0.25, **NAMED)


@frames
@pytest.mark.parametrize("options", [{}, {"validation_split": 0.25}], ids=str)
def test_bad_weights_labels_and_sizes(model, make, options):
    with pytest.raises(ValueError, match="column 'share' of sample_weight holds nan in row 33 "):
        model.fit(table(make, share=np.nan), **NAMED, **options)
    with pytest.raises(ValueError, match=r"column 'd' of x holds -1e\+300 in row 33 .*overflow"):
        model.fit(table(make, d=-1e300), **NAMED, **options)
    for label in (np.nan, 7.0):
        with pytest.raises(ValueError, match=f"column 'price' of y holds {label} in row 33 "):
            linear("binary_crossentropy").fit(table(make, price=label), **NAMED, **options)


def test_bad_weights_and_labels_in_a_stream(model):
    with pytest.raises(ValueError, match=r"'share' .* holds -1.0 in row 3 of the batch"):
        model.fit(stream(table(share=-1.0)), **NAMED)
    with pytest.raises(ValueError, match=r"'price' of y holds 7.0 in row 3 of the batch"):
        linear("binary_crossentropy").fit(stream(table(price=7.0)), **NAMED)
