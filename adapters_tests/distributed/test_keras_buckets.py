import keras
import pytest

import adapters
from adapters_tests.storage.helpers import X
from adapters_tests.tools import same_bits


@pytest.mark.parametrize("name", ["net.keras", "net.weights.h5"])
def test_its_own_files_go_to_a_bucket_and_back(bucket, name):
    def make():
        return adapters.Model(keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]))

    first, second = make(), make()
    first.save(f"{bucket}/{name}")
    second.load_weights(f"{bucket}/{name}")
    assert same_bits(second.predict(X), first.predict(X))
