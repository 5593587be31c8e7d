import functools
import json
import re

import pytest

from agentenv_trl.backends.faults import reports_fault


@pytest.mark.parametrize("quote", [str, repr, json.dumps, str.lower])
@pytest.mark.parametrize("pattern", ["upstream", "upstream.*", ".*upstream", r"(?i)upstream \S+"])
@pytest.mark.parametrize("page", ["upstream x", "UPSTREAM x", 'a\nupstream "x\'s"\n'])
def test_an_error_that_quotes_the_model_is_no_fault(quote, pattern, page):
    assert not reports_fault(re.compile(pattern), f"No page {quote(page)}, sorry.", [{"page": page}])


def test_a_match_in_the_arguments_hides_no_other_fault():
    faults, sent = re.compile("timeout|rate limit"), [{"timeout": 5}]
    assert not reports_fault(faults, "The timeout must be 10 or more.", sent)
    assert reports_fault(faults, "Over the rate limit.", sent)


def test_arguments_of_any_depth_are_read():
    deep = functools.reduce(lambda inner, _: [inner], range(5000), "upstream")
    assert not reports_fault(re.compile("upstream"), "No page upstream.", [deep])
    assert reports_fault(re.compile("outage"), "An outage.", [deep])
