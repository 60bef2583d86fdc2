import keras
import pytest

from adapters_tests.tools import identity


class Custom(keras.losses.Loss):
    pass


@pytest.mark.parametrize("argument", ["loss", "metrics"])
def test_keras_own_losses_and_metrics_are_refused(argument):
    for given in (
        keras.losses.SparseCategoricalCrossentropy(),
        keras.losses.MeanSquaredError,
        keras.losses.binary_crossentropy,
        keras.metrics.SparseCategoricalAccuracy(),
        Custom(),
    ):
        with pytest.raises(TypeError, match=r"Keras's own .* adapters\.(losses|metrics)"):
            identity(**{argument: given})
