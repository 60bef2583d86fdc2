"""Trains as a new user would, outside the checkout. `nox -s package` runs it with each extra."""

import os
import sys

os.environ["KERAS_BACKEND"] = "jax"

import jax
import numpy as np
import optax

import adapters

extra = sys.argv[1]
jax.config.update("jax_num_cpu_devices", 2)
module = adapters.nn.Linear(2)
if extra in ("flax", "examples"):
    import flax.linen

    module = flax.linen.Dense(2)
elif extra == "haiku":
    import haiku

    module = haiku.transform(lambda x: haiku.Linear(2)(x))
elif extra == "equinox":
    import equinox

    module = equinox.nn.Linear(4, 2, key=jax.random.key(0))
elif extra == "keras":
    import keras

    module = keras.layers.Dense(2)

x = np.random.default_rng(0).normal(size=(256, 4))
sharding = "fsdp" if extra == "none" else None
model = adapters.Model(module, "crossentropy", "accuracy", optax.adam(0.1), sharding=sharding)
callbacks = [adapters.callbacks.TensorBoard("logs")] if extra == "tensorboard" else []
history = model.fit(x, x[:, 0] > 0, epochs=5, callbacks=callbacks, verbose=0)
model.save("model")
model.load("model")
if extra == "cloud":
    import obstore  # noqa: F401
if extra == "export":
    model.export("exported")
if extra == "sklearn":
    assert adapters.sklearn.Classifier(module).fit(x, x[:, 0] > 0).score(x, x[:, 0] > 0) > 0.9
if extra == "plot":
    history.plot("curves.png")

package = os.path.dirname(adapters.__file__)
assert "site-packages" in package and os.path.exists(os.path.join(package, "py.typed"))
assert history.history["accuracy"][-1] > 0.9
print(f"{extra}: accuracy {history.history['accuracy'][-1]:.2f}")
