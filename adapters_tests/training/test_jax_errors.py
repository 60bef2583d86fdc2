"""The errors of JAX that are recognised by their text, which a new release may reword."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import adapters
from adapters_tests.tools import ROOT, assert_close, points

X, _ = points(4)

UNEVEN = """
import jax, numpy as np, adapters
jax.config.update("jax_num_cpu_devices", 2)
with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
    adapters.Model(lambda x: jax.sharding.reshard(x, jax.P("data"))).predict(np.ones((3, 4)))
"""


def test_running_out_of_memory_is_explained():
    def module(params, x):
        return params * jnp.sort(x[:, None] * x[None, :], axis=0)[3]

    model = adapters.Model(module, lambda y_pred: y_pred, None, "sgd", params=1.0)
    rows = 1_500_000  # 9 TB, and a sort cannot be fused away.
    with pytest.raises(jax.errors.JaxRuntimeError, match="Lower batch_size"):
        model.fit(np.ones(rows, "f4"), batch_size=rows, shuffle=False, verbose=0)


def test_a_module_that_needs_explicit_axes_gets_them():
    with jax.set_mesh(jax.make_mesh((1,), ("data",), (AxisType.Explicit,))):
        model = adapters.Model(lambda x: jnp.dot(x, np.eye(4), out_sharding=jax.P("data")))
        assert_close(model.predict(X), X)


def test_rows_that_explicit_axes_cannot_split_are_explained():
    run = subprocess.run([sys.executable, "-c", UNEVEN], cwd=ROOT, capture_output=True, text=True)
    assert "pass drop_remainder=True" in run.stderr


def test_a_constraint_on_an_axis_that_the_mesh_lacks_is_explained():
    def module(x):
        return jax.lax.with_sharding_constraint(x, jax.P(None, "tensor"))

    with pytest.raises(ValueError, match="over 'tensor', but the mesh"):
        adapters.Model(module, sharding={"data": jax.device_count()}).predict(X)


def test_an_axis_name_that_nobody_binds_has_one_replica():
    assert_close(adapters.Model(lambda x: jax.lax.pmean(x, "devices")).predict(X), X)


@pytest.mark.backend("equinox")
def test_a_state_that_differs_from_row_to_row_is_explained():
    import equinox as eqx

    class Latest(eqx.Module):
        index: eqx.nn.StateIndex

        def __init__(self):
            self.index = eqx.nn.StateIndex(jnp.zeros(4))

        def __call__(self, x, state):
            return x, state.set(self.index, x)

    with pytest.raises(ValueError, match="differs from row to row"):
        adapters.Model(Latest()).predict(X)
