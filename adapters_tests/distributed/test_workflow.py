"""`Whole`, clipping and the rows of a NaN, on a mesh."""

import jax
import optax
import pytest

import adapters
from adapters_tests.tools import assert_close, classifier
from adapters_tests.workflow import test_nan_source as nans
from adapters_tests.workflow.test_whole import F1, X, Y
from adapters_tests.zoo import function


@pytest.mark.parametrize("sharding", ["fsdp", "explicit"])
def test_a_mesh_clips_and_scores_as_one_device_does(sharding):
    def trained(**options):
        model = classifier(function, optimizer=optax.sgd(0.1), clip_norm=0.5, **options)
        model.metrics = [F1]
        return model.fit(X, Y, batch_size=16, validation_data=(X, Y), verbose=0).history

    if sharding == "explicit":
        sharding = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))
    assert_close(trained(sharding=sharding), trained())


def test_a_nan_on_a_mesh_has_its_rows():
    model = adapters.Model(
        nans.logarithm, "crossentropy", None, "sgd", params=nans.PARAMS, sharding="fsdp"
    )
    assert nans.error_of(None, nans.BAD, nans.Y, model=model, batch_size=10).rows == [37, 39]
