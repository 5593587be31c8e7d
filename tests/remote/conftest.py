import pytest

pytest.importorskip("openenv")


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in ("WORLD_SIZE", "MAX_CONCURRENT_ENVS", "http_proxy", "https_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
