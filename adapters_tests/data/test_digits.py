"""Whole numbers that lose digits on their way to float32."""

import numpy as np
import pytest

from adapters._core.compat import enable_x64
from adapters_tests.tools import identity

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IDS = 2**24 + 1 + np.arange(8)
RANDOM = np.random.default_rng(0).uniform(size=8)


def test_ids_beside_floats_are_named_by_their_column():
    frame = pytest.importorskip("pandas").DataFrame({"size": RANDOM, "user": IDS})
    with pytest.warns(UserWarning, match="Column 'user' of x .*np.unique"):
        identity().predict(frame)
    assert (identity().predict(frame[["user"]])[:, 0] == IDS).all()


@pytest.mark.parametrize("seconds", [1, 600])
def test_a_stream_of_timestamps_warns_once(seconds):
    x = np.stack([RANDOM, 1.7e9 + seconds * np.arange(8)], axis=1)
    with pytest.warns(UserWarning, match=r"Column 1 of x .*t - t.min\(\)") as caught:
        identity().predict(iter([x, x[:6], x]))
    assert len(caught) == 1


@pytest.mark.parametrize(
    "x",
    [RANDOM, 1e9 * RANDOM, np.round(1e9 * RANDOM), IDS - 9.0, 4.0 * (IDS - 9), np.full(8, 1e9 + 1)],
)
def test_harmless_rounding_gives_no_warning(x):
    np.testing.assert_allclose(identity().predict(x), x, rtol=1e-7)


def test_64_bits_keep_every_digit():
    with enable_x64(True):
        assert (identity().predict(IDS.astype(float)) == IDS).all()
