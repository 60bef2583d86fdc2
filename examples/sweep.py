"""Find a learning rate with one ensemble, and see how much the seed matters with another."""

import sys

import flax.linen as nn
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import adapters

x, y = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(x / 16, y, train_size=1280, random_state=0)


def build(rate: float, seed: int = 0) -> adapters.Model:
    module = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(10)])
    return adapters.Model(module, "crossentropy", ["accuracy"], optax.adam(rate), seed=seed)


rates = np.geomspace(1e-4, 1, 9)
sweep = adapters.Ensemble(build, rate=rates)
history = sweep.fit(x, y, epochs=20, validation_split=0.2, verbose=0)
for rate, loss in zip(rates, history.history["val_loss"][-1], strict=True):
    print(f"rate {rate:6.4f}: validation loss {loss:.3f}")
best = rates[sweep.index(sweep.best("val_loss"))]

seeds = adapters.Ensemble(lambda seed: build(best, seed), seed=range(12))
seeds.fit(x, y, epochs=20, verbose=0)
each = seeds.evaluate(x_test, y_test, verbose=0)["accuracy"]
together = (seeds.predict(x_test).mean(axis=0).argmax(axis=-1) == y_test).mean()
print(f"\nTest accuracy at rate {best:.4f}, over {len(seeds)} seeds:")
print(f"  {each.mean():.3f} +- {each.std():.3f}, from {each.min():.3f} to {each.max():.3f}")
print(f"  {together:.3f} with their logits averaged; guessing gives 0.1")
if each.min() < 0.9:
    sys.exit("The models did not learn.")
