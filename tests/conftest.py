import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data that GN_TEST_DATA names."""
    if not os.environ.get("GN_TEST_DATA"):
        pytest.skip("GN_TEST_DATA is not set")
    return Path(os.environ["GN_TEST_DATA"]).resolve()


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["GN_PLUGINS_CACHE"] = str(tmp_path_factory.mktemp("cache"))
