import pytest

from agentenv_trl import Fault, TooManyFaultsError
from agentenv_trl.rollout.health import FaultMonitor, Health
from tests.support.worlds import probe_env

FAULT = Fault("tool_error", "OSError: gone", "read")


def batch(faults, size=16, world="w", limit=0.5):
    return [Health(world, limit, FAULT if index < faults else None) for index in range(size)]


def test_an_outage_passes_but_a_lasting_rate_stops():
    monitor = FaultMonitor()
    for faults in (0, 16, 16, 8, 9, 9):
        monitor.check(batch(faults))
    with pytest.raises(TooManyFaultsError, match=r"(?s)max_fault_rate=0\.5.*tool_error in read: OSError: gone"):
        monitor.check(batch(9))


def test_one_broken_world_does_not_hide_in_a_mix():
    monitor = FaultMonitor()
    with pytest.raises(TooManyFaultsError, match="broken's"):
        for _ in range(6):
            monitor.check(batch(0, 56) + batch(8, 8, "broken"))


def test_no_limit_never_stops():
    monitor = FaultMonitor()
    assert [monitor.check(batch(16, limit=None)) for _ in range(5)] == [None] * 5


def test_every_failure_is_counted_and_the_log_stays_short(caplog):
    with probe_env() as env:
        for _ in range(100):
            episode = env.episode("task-0")
            episode.call("crash")
            episode.result()
        assert env.counts["crashes/RuntimeError"] == 100
    assert len(caplog.records) == 7
    assert caplog.text.count("Traceback") == 1
