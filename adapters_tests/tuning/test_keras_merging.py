import keras
import numpy as np
import pytest

import adapters
from adapters_tests.tools import assert_close
from adapters_tests.tuning.test_lora_merging import X, tuned


def test_a_layer_in_bfloat16_takes_a_wider_merge_and_callbacks_get_that():
    dense = keras.layers.Dense(4, kernel_initializer="ones", dtype="bfloat16")
    net, expected = keras.Sequential([keras.Input((4,)), dense]), X @ np.full((4, 4), 1.001)
    model, seen = tuned(adapters.lora(net, "*", rank=1), 1e-3, loss="mse"), []
    with pytest.raises(ValueError, match="round away"):
        model.to_module()
    assert_close(model.to_module(dtype="float32")(X), expected)
    assert dense.kernel.dtype == dense.compute_dtype == "bfloat16"

    class Calling(keras.callbacks.Callback):
        def on_test_end(self, logs=None):
            seen.append(self.model(X))

    model.evaluate(X, X, callbacks=[Calling()], verbose=0)
    assert_close(seen, [expected])
