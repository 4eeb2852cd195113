import gc
import os

# The suite runs in two workers and starts ranks of its own; more threads would only fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The tolerances are those of a CPU, and ranks would each need a GPU.
os.environ["TREADLE_DEVICE"] = "cpu"

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def unavailable(reason):
    """Skips, except in CI, where everything must run."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def pytest_runtest_setup():
    """Runs call the garbage collector, which would otherwise walk all of torch and transformers each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut could tell the difference, and a run syncs dozens of files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    os.environ["TREADLE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def fp32_by_default():
    """Results are compared at fp32's tolerances, also on a processor that would train wide models in bf16."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("treadle.ops.cpu.processor.BF16_MIN_WIDTH", 2**20)
        yield


@pytest.fixture(scope="session")
def hub():
    """A function from a Hub name to its downloaded folder."""
    from treadle.errors import InputError
    from treadle.storage.hub import locate

    def download(name):
        try:
            return locate(name, weights=True)
        except InputError as error:
            unavailable(f"needs {name} from the Hub: {error}")

    return download
