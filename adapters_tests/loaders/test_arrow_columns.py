"""Columns that Arrow keeps for pandas, and its decimals."""

from decimal import Decimal

import numpy as np
import pytest

import adapters
from adapters_tests.tools import identity, linear, points

pa, pd = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")

X, _ = points(12)
FRAME = pd.DataFrame(X, np.arange(12) ** 2, list("abcd")).assign(label=X.sum(1))


@pytest.mark.parametrize("name", [None, "user"])
@pytest.mark.parametrize("kind", ["Table", "RecordBatch"])
def test_a_stored_index_is_no_feature(kind, name):
    table = getattr(pa, kind).from_pandas(FRAME.rename_axis(name))
    assert linear("mae").evaluate(table, verbose=0)["loss"] == pytest.approx(0, abs=1e-6)


def test_nor_is_it_in_a_data_set():
    data = pytest.importorskip("datasets").Dataset.from_pandas(FRAME)
    for given in (data, data.to_iterable_dataset()):
        assert linear("mae").evaluate(given, verbose=0)["loss"] == pytest.approx(0, abs=1e-6)


def test_nor_beside_lists():
    frame = pd.DataFrame({"x": list(X)}, FRAME.index).rename_axis("user")
    assert (identity().predict(pa.Table.from_pandas(frame)) == X).all()


def test_a_module_may_ask_for_it():
    table = pa.Table.from_pandas(FRAME.rename_axis("user"))[:3].select(["a", "user"])
    assert adapters.Model(lambda a, user: user).predict(table).tolist() == [0, 1, 4]


def test_decimals_are_numbers():
    table = pa.table({"price": [Decimal("1.25"), Decimal("2.50")]})
    assert identity().predict(table).tolist() == [[1.25], [2.5]]
