import jax
import pytest

jax.config.update("jax_enable_x64", True)


@pytest.fixture
def without_x64():
    """JAX as a new user finds it."""
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", True)


@pytest.fixture
def compilations():
    """A list that grows by one with each program that XLA compiles."""
    seen = []
    _listeners.append(seen)
    yield seen
    _listeners.remove(seen)


_listeners = []


def _record(event, duration, **details):
    if event.endswith("backend_compile_duration"):
        for seen in _listeners:
            seen.append(details)


jax.monitoring.register_event_duration_secs_listener(_record)
