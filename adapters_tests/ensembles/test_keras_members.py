import keras
import numpy as np

import adapters
from adapters_tests.ensembles.sweeps import alone, assert_same_runs, line


def test_compiled_models_with_callbacks_of_keras():
    def build(rate):
        net = keras.Sequential(
            [keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="ones")]
        )
        net.compile(keras.optimizers.SGD(rate), "mse", metrics=[keras.metrics.R2Score()])
        return adapters.Model(net)

    x, y = line()
    many, models = adapters.Ensemble(build, rate=[0.05, 1.0]), alone(build, rate=[0.05, 1.0])
    for model in (many, *models):
        stopping = keras.callbacks.EarlyStopping("loss", patience=1, restore_best_weights=True)
        slower = keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.99 * rate)
        model.fit(
            x, y[:, np.newaxis], batch_size=8, epochs=4, callbacks=[stopping, slower], verbose=0
        )
    assert many[0].step > many[1].step
    assert_same_runs(many, models, 1e-3)
