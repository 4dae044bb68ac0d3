import jax
import pytest
from hypothesis import settings

jax.config.update("jax_enable_x64", True)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def free_compiled_code():
    """Thousands of kernels would otherwise pile up in one process."""
    yield
    jax.clear_caches()
