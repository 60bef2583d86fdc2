"""What `init` adds, and how blocks nest, no public call shows: so this imports `collect`."""

import threading

import jax
import jax.numpy as jnp
import pytest

from adapters import adapt, add_loss, add_metric
from adapters._core.added import collect, pass_on


def reporting(x):
    add_loss("term", x)
    return x


def test_a_name_used_again_is_numbered():
    with collect() as extras:
        add_loss("a", 1.0)
        add_loss("a", 2.0)
        add_metric("a", 3.0)
    add_loss("outside", 4.0)
    assert extras == ({"a": 1, "a_1": 2}, {"a": 3}, {})


def test_an_inner_block_keeps_its_own_until_passed_on():
    with collect() as outer:
        with collect() as inner:
            add_metric("m", 1.0)
        assert not outer.metrics
        pass_on(inner)
    assert outer.metrics == {"m": 1}


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.checkpoint])
def test_an_inner_transform_is_refused_even_if_it_was_traced_before(transform):
    f = transform(reporting)
    f(jnp.ones(2))
    with collect(), pytest.raises(RuntimeError, match="would leak a tracer"):
        f(jnp.ones(2))


def test_another_thread_adds_nothing_here():
    with collect() as extras:
        thread = threading.Thread(target=reporting, args=(1.0,))
        thread.start()
        thread.join()
    assert not extras.losses


def losses_of_init(module):
    def names():
        with collect() as added:
            adapt(module).init(jax.random.key(0))(jnp.ones((6, 4)))
        return added.losses

    return list(jax.eval_shape(names))


def test_init_reports_each_loss_once(family):
    assert losses_of_init(family.reporter()) == ["activity"]


@pytest.mark.backend("linen")
def test_init_reports_each_sown_loss_once():
    from adapters_tests.backends.test_linen import Sower

    assert losses_of_init(Sower()) == ["penalty", "penalty_1"]


def test_the_name_comes_first():
    with pytest.raises(TypeError, match=r"add_loss\('name', value\)"):
        add_loss(1.0, "term")
