"""Ids and timestamps that would merge on their way to float32."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from adapters_tests.tools import enable_x64, identity

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IDS = 2**24 + 1 + np.arange(8)
RANDOM = np.random.default_rng(0).uniform(size=300_000)
FEW = RANDOM[:8]
REFUSED = {
    "ids": lambda: IDS,
    "two ids": lambda: 1e9 + np.arange(2),
    "negative ids": lambda: -IDS,
    "ids in the middle rows": lambda: np.insert(np.arange(9000), 4500, 10**9 + np.arange(9)),
    "millions of ids": lambda: 2**24 + np.arange(3_000_000),
    "half seconds": lambda: 1.7e9 + 0.5 + np.arange(64),
    "milliseconds": lambda: 1.7e9 + np.arange(500) / 1000,
    "ten minutes": lambda: 1.7e9 + 600 * np.arange(8),
    "a day of seconds, with gaps": lambda: np.append(1.7e9 + np.arange(86400), [np.nan, -1]),
    "two months of events": lambda: 1.7e9 + 5e6 * RANDOM,
    "Julian dates": lambda: 2_460_000.5 + np.arange(20_000) / 24,
}
SOUND = {
    "fractions": lambda: FEW,
    "large": lambda: 1e9 * FEW,
    "large and whole": lambda: np.round(1e9 * FEW),
    "exact": lambda: IDS - 9.0,
    "exact and large": lambda: 4.0 * (IDS - 9),
    "constant": lambda: np.full(8, 1e9 + 1),
    "noise": lambda: 1 + 1e-9 * FEW,
    "large noise": lambda: 1e9 + 1e-4 * FEW,
    "crowded prices": lambda: np.round(1e8 + 1e7 * RANDOM),
    "crowded cents": lambda: np.round(3e6 + 1e5 * RANDOM, 2),
    "asking prices": lambda: np.array([5e5, 19_999_999, 2e7, 24_999_999, 2.5e7]),
    "hours": lambda: 1.7e9 + 3600 * np.arange(3),
    "infinite": lambda: np.array([np.inf, -np.inf, np.nan, 1e9]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_merging_is_refused(name):
    with pytest.raises(ValueError, match=r"^x holds .*np.unique.*t - t.min\(\).*float32.*x64"):
        identity().predict(REFUSED[name]().astype(float))


@pytest.mark.parametrize("name", SOUND)
def test_harmless_rounding_is_not(name):
    x = SOUND[name]()
    np.testing.assert_array_equal(identity().predict(x, batch_size=2**16), x.astype("float32"))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("ids", [IDS, IDS.astype("int32"), 10**18 + np.arange(8)])
def test_ids_beside_floats_are_named_by_their_column(frame, ids):
    with pytest.raises(ValueError, match="column 'user' of x holds"):
        identity().predict(frame({"size": FEW.astype("float32"), "user": ids}))


def test_ids_among_whole_numbers_stay_whole():
    frame = pd.DataFrame({"user": IDS, "new": FEW > 0.5})
    assert (identity().predict(frame)[:, 0] == IDS).all()


def test_a_cast_says_that_the_digits_do_not_matter():
    frame = pd.DataFrame({"size": FEW, "user": IDS.astype("float32")})
    assert (identity().predict(frame)[:, 1] == IDS.astype("float32")).all()


def test_every_batch_of_a_stream_is_judged():
    sound, times = np.stack([FEW, FEW], 1), np.stack([FEW, 1.7e9 + np.arange(8)], 1)
    with pytest.raises(ValueError, match="column 1 of x holds"):
        identity().predict(iter([sound] * 100 + [times]))


def test_the_quick_path_of_predict_judges_too():
    model = identity()
    model.predict(FEW)
    with pytest.raises(ValueError, match="too close"):
        model.predict(IDS.astype(float))


@pytest.mark.parametrize("dtype", ["float64", "int64", "int32"])
def test_labels_are_judged_but_not_weights(dtype):
    model = identity("mae")
    with pytest.raises(ValueError, match=r"^y holds"):
        model.evaluate(FEW, IDS.astype(dtype), verbose=0)
    logs = model.evaluate(FEW, FEW + 1, sample_weight=IDS.astype(dtype), verbose=0)
    assert logs["loss"] == pytest.approx(1)


@pytest.mark.bits
def test_64_bits_keep_every_digit():
    with enable_x64(True):
        assert (identity().predict(IDS.astype(float)) == IDS).all()
