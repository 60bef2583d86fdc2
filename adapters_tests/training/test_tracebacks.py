"""A user's mistake is not buried under our frames."""

import traceback
from pathlib import Path

import jax
import pytest

import adapters
from adapters_tests.tools import classifier, linear, points
from adapters_tests.zoo import function

X, Y = points(8)
PACKAGE = Path(adapters.__file__).parent


def frames(error):
    """How many frames of its traceback are ours, and the names of those in this file."""
    stack = traceback.extract_tb(error.__traceback__)
    ours = sum(Path(frame.filename).is_relative_to(PACKAGE) for frame in stack)
    return ours, [frame.name for frame in stack if frame.filename == __file__]


def raised(call):
    with pytest.raises(Exception) as caught:
        call()
    return caught.value


@pytest.mark.costly
@pytest.mark.filterwarnings("ignore:Layer .* has unbuilt state")
def test_a_fault_in_the_module_shows_the_call_and_the_faulty_line(family):
    def faulty(self, x):
        return self.dense(x).no_such_attribute

    error = raised(lambda: adapters.Model(family.custom(faulty)).predict(X))
    assert frames(error) == (1, ["raised", "<lambda>", "faulty"])


def test_a_refusal_shows_the_call_and_the_line_that_refuses():
    error = raised(lambda: classifier(function).fit(X, Y + 5, verbose=0))
    assert frames(error) == (2, ["raised", "<lambda>"]) and "got the label" in str(error)


def test_a_loader_and_the_cause_of_its_error_keep_their_frames():
    def loader():
        yield X, X[:, 0]
        try:
            linear().load("no such file")
        except FileNotFoundError as error:
            raise KeyError from error

    error = raised(lambda: linear().fit(loader, verbose=0))
    assert frames(error) == (1, ["raised", "<lambda>", "loader"])
    assert frames(error.__cause__) == (1, ["loader"])


def test_jaxs_switch_shows_every_frame():
    before = jax.config.jax_traceback_filtering
    jax.config.update("jax_traceback_filtering", "off")
    try:
        error = raised(lambda: linear().fit(X, X, verbose=0))
    finally:
        jax.config.update("jax_traceback_filtering", before)
    assert frames(error)[0] > 10
