import pickle

import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest

from adapters.callbacks import History
from adapters_tests.callbacks.scripted import play, val_losses

matplotlib.use("agg")
EPOCHS = [logs | {"matrix": np.eye(2)} for logs in val_losses(None, 3, None, 1)]


@pytest.mark.costly
def test_a_resumed_history_plots_validation_at_its_epochs(tmp_path):
    history = History()
    play(history, EPOCHS, resume=play(History(), EPOCHS)[1])
    assert history.epoch == [0, 1, 2, 3]
    assert history.history["val_loss"] == [3, 1]
    np.testing.assert_array_equal(history.history["matrix"], [np.eye(2)] * 4)
    (axes,) = history.plot(tmp_path / "curves.png").axes
    assert {line.get_label(): line.get_xydata().tolist() for line in axes.lines} == {
        "training": [[1, 0.5], [2, 0.5], [3, 0.5], [4, 0.5]],
        "validation": [[2, 3], [4, 1]],
    }
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_name_is_not_read_as_mathematics(tmp_path):
    history = History()
    play(history, [{r"$\oops$": 1.0}])
    assert history.plot(tmp_path / "curves.svg").axes[0].get_title() == r"$\oops$"


def test_only_a_curve_that_would_lie_flat_gets_a_log_scale(tmp_path):
    history = History()
    curves = {
        "loss": [900, 9, 0.9, 0.09, np.nan],
        "rate": [1, 0.9, 0.5, 0.1, 1e-9],
        "errors": [900, 9, 1, 0, 0],
    }
    play(history, [{key: own[epoch] for key, own in curves.items()} for epoch in range(5)])
    figure = history.plot(tmp_path / "curves.svg")
    assert [axes.get_yscale() for axes in figure.axes] == ["log", "linear", "linear"]


def test_one_epoch_of_an_ensemble_tells_validation_from_training(tmp_path):
    history = History()
    play(history, [{"loss": np.ones(2), "val_loss": np.zeros(2)}], members=["a", "b"])
    (axes,) = history.plot(tmp_path / "curves.svg").axes
    assert [line.get_marker() for line in axes.lines] == ["o", "o", "x", "x"]


def test_holds_plain_numbers_and_pickles_without_the_model():
    history = History()
    play(history, [{"a": np.float32(1), "b": jnp.asarray(2.0)}])
    values = pickle.loads(pickle.dumps(history)).history
    assert values == {"a": [1], "b": [2]}
    assert {type(value) for (value,) in values.values()} == {float}


def test_nothing_to_plot():
    with pytest.raises(ValueError, match="no metrics"):
        History().plot()
