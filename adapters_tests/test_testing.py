import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adapters
from adapters import OutputStates
from adapters.testing import check_adapter

X = np.linspace(-1, 2, 6, dtype="float32").reshape(3, 2)


class Scale:
    def __init__(self):
        self.w, self.training = np.full(2, 3, "float32"), False


class Sound(adapters.Adapter):
    """Keeps the contract; each subclass below breaks one rule."""

    def __init__(self, module):
        self.module = module

    def init(self, rng):
        return lambda x: OutputStates(x, {"w": jnp.array(self.module.w)}, self.start(x))

    def apply(self, params, states, training, rng):
        return lambda x: self.pack(
            self.forward(params["w"], x, training, rng), params, self.update(states, x)
        )

    def start(self, x):
        return {"seen": jnp.zeros(1, "float32")}

    def forward(self, w, x, training, rng):
        return w * x + training * jax.random.uniform(rng)

    def update(self, states, x):
        return {"seen": states["seen"] + x.sum()}

    pack = OutputStates


def check(**changes):
    kind = type("Kind", (Scale,), {})
    adapters.register_adapter(kind)(type("Faulty", (Sound,), changes))
    check_adapter(kind(), X)


def writes_into_states(self, states, x):
    states["seen"] = states["seen"] + 1
    return states


def flips_the_mode(self, w, x, training, rng):
    self.module.training = training
    return w * x


def writes_into_the_module(self, w, x, training, rng):
    self.module.w[0] = 0
    return w * x


def needs_init(self, rng):
    self.start = lambda x: {"seen": jnp.zeros(1, "float32")}
    self.update = lambda states, x: states
    return Sound.init(self, rng)


def on_host(self, w, x, training, rng):
    return w * jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def in_a_while_loop(self, w, x, training, rng):
    return x * jax.lax.while_loop(lambda w: w.sum() < 10, lambda w: 2 * w, w)


ticks = itertools.count()
FAULTS = [
    ("return type", "gave tuple", {"pack": lambda self, *parts: parts}),
    ("return type", "float at 'states/seen'", {"start": lambda self, x: {"seen": 0.0}}),
    ("purity", "second apply", {"forward": lambda self, w, x, *_: w * x + next(ticks)}),
    ("purity", "second init", {"start": lambda self, x: {"seen": jnp.ones(1) * next(ticks)}}),
    ("purity", "was passed", {"update": writes_into_states}),
    ("module untouched", "'training'", {"forward": flips_the_mode}),
    ("module untouched", "'w'", {"forward": writes_into_the_module}),
    ("stable states", "structure", {"update": lambda self, s, x: s | {"last": x}}),
    ("stable states", "(2,)", {"update": lambda self, s, x: {"seen": jnp.tile(s["seen"], 2)}}),
    ("stable states", "int32", {"update": lambda self, s, x: {"seen": jnp.ones(1, "int32")}}),
    ("stable states", "weakly", {"start": lambda self, x: {"seen": jnp.asarray(0.0)}}),
    ("starting states", "'seen'", {"start": lambda self, x: {"seen": x.mean()}}),
    ("keys", "raw key", {"forward": lambda self, w, x, training, rng: w * x + rng.ndim}),
    ("jit", "Tracer", {"forward": lambda self, w, x, *_: w * np.asarray(x)}),
    ("jit", "TypeError", {"init": needs_init, "update": None}),
    ("grad", "never reads", {"forward": lambda self, w, x, *_: x * self.module.w}),
    ("grad", "while_loop", {"forward": in_a_while_loop}),
    ("vmap", "vmap_method", {"forward": on_host}),
    ("to_module", "KeyError", {"to_module": lambda self, params, states: params["kernel"]}),
]


def test_a_sound_adapter_passes():
    check()


@pytest.mark.parametrize(("rule", "detail", "changes"), FAULTS)
def test_a_broken_rule_is_named(rule, detail, changes):
    with pytest.raises(AssertionError, match=f"Faulty breaks the rule '{rule}'") as caught:
        check(**changes)
    assert detail in str(caught.value)


def lookup(ids, params):
    params = jnp.arange(4.0) if params is None else params
    return OutputStates((params[ids] > 1).astype("int32"), params, None)


def carries_a_key(x, states, rng):
    return OutputStates(x, None, rng if states is None else jax.random.fold_in(states, 1))


@pytest.mark.parametrize(
    ("module", "inputs"),
    [
        (lookup, (np.array([0, 3]),)),
        (carries_a_key, (X,)),
        (jnp.log, (jnp.asarray(X, jnp.bfloat16),)),
        (lambda x, how, axis: getattr(x["a"], how)(axis), ({"a": X}, "sum", 1)),
    ],
)
def test_unusual_but_sound_modules_pass(module, inputs):
    check_adapter(module, *inputs)
