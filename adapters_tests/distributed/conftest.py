"""Simulates four devices, which must happen before JAX starts its backend, and serves buckets."""

import secrets

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(scope="session")
def s3():
    from adapters_tests.s3 import Server

    with Server().running() as server:
        yield server


@pytest.fixture
def bucket(s3, monkeypatch):
    """The address of a new bucket, which child processes reach too."""
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(s3, "gate", lambda request: None)
    return s3.make_bucket(f"bucket-{secrets.token_hex(4)}")
