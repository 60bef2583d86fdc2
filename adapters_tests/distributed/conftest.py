"""Simulates four devices, which must happen before JAX starts its backend."""

import jax

jax.config.update("jax_num_cpu_devices", 4)
