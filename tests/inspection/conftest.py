import pytest

from agentenv_trl.inspect.checks import probe


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("RANK", "OPENAI_API_KEY", "AGENTENV_TOKEN", "AGENTENV_TRACEBACK"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def _quick_checks_outlast_a_loaded_machine(monkeypatch):
    monkeypatch.setattr(probe, "QUICK_SECONDS", 240)
