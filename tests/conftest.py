import gc
import os
import signal

import pytest

# Before torch loads: the test models are tiny, and more threads only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

pytest_plugins = ["tests.support.real_vllm"]


def pytest_addoption(parser):
    parser.addoption("--real-vllm", action="store_true", help="also run the tests under real vLLM (make test-vllm)")
    parser.addoption("--programs", action="store_true", help="also train released agents (make test-programs)")
    parser.addoption("--colab", action="store_true", help="also install over Colab's packages (make test-colab)")
    parser.addoption("--browsers", action="store_true", help="fail if Chromium or Firefox is missing (.ci/run)")
    parser.addoption("--gpu", action="store_true", help="fail if the GPU test finds no GPU (make test-gpu)")


@pytest.hookimpl(tryfirst=True)  # `-m` must see the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker("slow")

    def is_repeat(item):  # TRL's own trainer has one path.
        chosen = getattr(getattr(item, "callspec", None), "params", {})
        return (chosen.get("trainer"), chosen.get("each_path")) == ("trl", "shuffled")

    items[:] = [item for item in items if not is_repeat(item)]


@pytest.fixture(params=["lockstep", "shuffled"])
def each_path(request, monkeypatch):
    """Run a test in lockstep, and again with a sampler that answers out of order."""
    monkeypatch.setattr("tests.support.training.DEFAULT_PATH", request.param)


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("RANK", "WORLD_SIZE", "MAX_CONCURRENT_ENVS", "OPENAI_API_KEY", "AGENTENV_TOKEN", "AGENTENV_TRACEBACK"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def _quick_checks_outlast_a_loaded_machine(monkeypatch):
    monkeypatch.setattr("agentenv_trl.inspect.checks.probe.QUICK_SECONDS", 240)


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Each training collects garbage. Walking all that is already loaded would take most of its time."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def ctrl_c():
    """A shell starts a job in the background with SIGINT ignored, and `nohup` ignores SIGHUP."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)
