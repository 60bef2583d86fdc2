import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.tools import ROOT, classifier, linear, points, same_bits

HUGE = """
import os, resource, jax, jax.numpy as jnp, optax, adapters

def sinkhorn(y_pred):
    def round_(u, _):
        kernel = jnp.exp(-y_pred @ jnp.ones((2, 422_220)))
        return 1 / (kernel @ (1 / (kernel.T @ u))), None
    return jax.lax.scan(jax.checkpoint(round_), jnp.ones(len(y_pred)), length=5)[0]

model = adapters.Model(adapters.nn.Linear(2), sinkhorn, optimizer=optax.adam(1e-3))
model.inspect(jax.ShapeDtypeStruct((239_696, 8), "float32"))
if os.path.exists("/proc"):  # Linux's getrusage would count the parent's memory.
    print(model.params, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
else:
    print(model.params, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
"""


@pytest.mark.costly
def test_an_array_of_377_gib_is_found_in_under_1_gb(tmp_path):
    (script := tmp_path / "solver.py").write_text(HUGE)
    lines = subprocess.check_output([sys.executable, script], text=True, cwd=ROOT).splitlines()
    assert "377 GiB" in lines[2] and "[239696, 422220]" in lines[2] and f"{script}:6" in lines[2]
    params, peak_kib = lines[-1].split()
    assert params == "None" and int(peak_kib) < 10**9 / 1024


def outer(v):
    return jnp.sin(v[:, None] * v[None, :]).sum(0)


@jax.custom_vjp
def large_only_backwards(v):
    return v


large_only_backwards.defvjp(lambda v: (v, None), lambda _, g: (outer(g),))
NESTED = {
    "scan": lambda v: jax.lax.scan(lambda c, _: (outer(c), None), v, length=1)[0],
    "while": lambda v: v * jax.lax.while_loop(lambda c: c[0] < 0, outer, jax.lax.stop_gradient(v)),
    "cond": lambda v: jax.lax.cond(v[0] > 0, outer, lambda same: same, v),
    "remat": jax.checkpoint(outer),
    "custom": large_only_backwards,
}


def wide(f):
    def module(params, x):
        return f(x * params)

    return adapters.Model(module, lambda y_pred: y_pred, None, optax.sgd(0.1), params=1.0)


@pytest.mark.parametrize("name", NESTED)
def test_arrays_are_found_inside_control_flow_with_the_users_line(name):
    report = wide(NESTED[name]).inspect(np.ones(500))
    assert report.arrays[0].shape[-2:] == (500, 500) and report.arrays[0].bytes == 500 * 500 * 4
    places = {(a.source, "".join(a.inside)) for a in report.arrays if a.shape == (500, 500)}
    # JAX puts what a custom backward rule computes at the line that calls the function.
    maker, offset = (wide, 2) if name == "custom" else (outer, 1)
    line = f"{__file__}:{inspect.getsourcelines(maker)[1] + offset}"
    assert any(source == line and name in inside + "custom" for source, inside in places)


def test_the_optimizers_arrays_are_not_blamed_on_the_call_of_inspect():
    report = linear(optimizer=optax.adam(0.1)).inspect(np.ones((8, 4)), np.ones(8))
    assert any(a.source.startswith("optax") for a in report.arrays)
    assert not any(a.source.startswith(__file__) for a in report.arrays)


@pytest.mark.costly
def test_the_report_has_the_estimates_the_plan_and_the_jaxpr(family, capsys):
    model = classifier(family, accumulate_steps=2)
    report = model.inspect(*points(1000))
    assert report.flops > 2 * 1000 * (4 * 8 + 8 * 3) and report.memory["arguments"] > 1000 * 4 * 4
    assert "dot_general" in str(report.jaxpr) and report.plan in capsys.readouterr().out
    assert model.opt_state is None
    with pytest.raises(RuntimeError, match="no weights yet"):
        model.learning_rate = 0.1


def test_running_out_of_memory_names_the_array_and_keeps_the_weights():
    # A sort cannot be fused away. Its gradient is left out: XLA may refuse so large a scatter.
    model = wide(lambda v: v * jnp.sort(jax.lax.stop_gradient(v[:, None] * v[None, :]), axis=0)[3])
    model.train_on_batch(np.ones(8))
    before = jax.tree.map(np.array, model.predict(np.ones(8)))
    rows = 1_500_000  # 9 TB.
    with pytest.raises(jax.errors.JaxRuntimeError, match=rf"(?s)\[{rows}, {rows}\].*batch_size"):
        model.fit(np.ones(rows, "f4"), batch_size=rows, shuffle=False, verbose=0)
    assert same_bits(model.predict(np.ones(8)), before)
