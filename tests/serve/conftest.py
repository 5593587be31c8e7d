import pytest

pytest.importorskip("openenv")
