import pytest

from tests.support import training


@pytest.fixture(params=["lockstep", "shuffled"])
def each_path(request, monkeypatch):
    """Run a test in lockstep, and again with a sampler that answers out of order."""
    monkeypatch.setattr(training, "DEFAULT_PATH", request.param)


def pytest_collection_modifyitems(items):
    """TRL's own trainer has one path."""

    def is_repeat(item):
        chosen = getattr(getattr(item, "callspec", None), "params", {})
        return (chosen.get("trainer"), chosen.get("each_path")) == ("trl", "shuffled")

    items[:] = [item for item in items if not is_repeat(item)]
