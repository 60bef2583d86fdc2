import re

import keras
import pytest

import adapters
from adapters_tests.tools import same_bits


def network():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])


@pytest.mark.parametrize(("name", "save"), [("n.weights.h5", "save_weights"), ("n.keras", "save")])
def test_a_file_is_named_with_a_line_that_reads_it(tmp_path, name, save):
    saved, model = network(), adapters.Model(network())
    getattr(saved, save)(tmp_path / name)
    with pytest.raises(ValueError, match="Keras") as caught:
        model.load_weights(tmp_path / name)
    line = re.search("Read it with `(.*)`", str(caught.value))[1]
    exec(line, scope := {"adapters": adapters, "keras": keras, "net": network()})
    model.load_weights(scope["weights"])
    assert same_bits(model.params, adapters.Model(saved).params)
