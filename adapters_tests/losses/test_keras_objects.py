import keras
import pytest

from adapters.losses._resolve import as_loss
from adapters.metrics._resolve import as_metric


class Custom(keras.losses.Loss):
    pass


@pytest.mark.parametrize("resolve", [as_loss, as_metric])
def test_keras_own_losses_and_metrics_are_refused(resolve):
    for given in (
        keras.losses.SparseCategoricalCrossentropy(),
        keras.losses.MeanSquaredError,
        keras.losses.binary_crossentropy,
        keras.metrics.SparseCategoricalAccuracy(),
        Custom(),
    ):
        with pytest.raises(TypeError, match=r"Keras's own .* adapters\.(losses|metrics)"):
            resolve(given)
