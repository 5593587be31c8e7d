import pytest


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("RANK", "OPENAI_API_KEY", "AGENTENV_TOKEN", "AGENTENV_TRACEBACK"):
        monkeypatch.delenv(name, raising=False)
