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


@pytest.mark.parametrize(
    ("pattern", "sent", "message"),
    [
        ("'overloaded'", "overloaded", "No table 'overloaded'"),
        (r"'status': 5\d\d", {"status": 503}, "input_value={'status': 503}"),
        (r"\[503\]", [503], "[503] is not of type 'string'"),
        ("rate limit", ["rate", "limit"], "No command rate limit"),
        ("rate limit", "rate  limit", "No page rate limit"),
        ("upstream.*", " upstream", "No page %20upstream, sorry"),
        ("upstream.*", "\x01upstream\ud800", r"No page '\x01upstream\ud800', sorry"),
        ("限流", "限流", "页面限流不存在"),
        ("upstream.*", "select upstream from nowhere", 'near "upstream": syntax error'),
        ("upstream", "upstream", "No page 'upstream': cannot open page_upstream.md"),
        ("upstream", "upstream/upstream", "404 for /search?q=upstream%2Fupstream"),
        ("upstream", "x" * 40 + "upstream please", "input_value='xxx...upstream please'"),
        ("限流", "限流", "页面限流不存在: 限流"),
        ("⚠", "⚠", "No page ⚠"),
        ("429", "0429", "No order 429"),
        ("429", "$29", "404 for /search?q=%2429"),
        (r"upstream \w+", "upstream down", "No page 'upstream down': cannot open page_upstream down.md"),
        ("upstream.*", "upstream", "No such file or directory: 'page_upstream'"),
        (r"upstream \S+", "upstream down", 'No key "page_upstream down"'),
        ("upstream.*", "upstream", r"Cannot open C:\pages\upstream, sorry"),
        ("upstream.*", "name LIKE '%upstream%'", "No row has upstream in it"),
        (r"\brate limit\b", ["rate", "limit"], r"No command rate limit\nTry --help"),
        (r"\bupstream\b.*", "upstream", r"No page upstream\nTry again"),
        ("403", "d3@3", "404 for /d3%403"),
        ("upstream.*", "upstreamé", r"Cannot open C:\\pages\\upstream\u00e9.md"),
        ("upstream.*", "upstreamé", r"no row LIKE '%upstream\u00e9%'"),
    ],
)
def test_nor_is_one_that_quotes_it_in_part_or_in_another_form(pattern, sent, message):
    assert not reports_fault(re.compile(pattern), message, [{"page": sent}])


@pytest.mark.parametrize(
    ("pattern", "sent", "message"),
    [
        ("^(?!Illegal)", {"page": "home"}, "database is down"),
        ("(?=.*upstream)(?=.*503)", {"page": "home"}, "upstream gave 503"),
        (".+", {"page": "a cat"}, "database is down"),
        ("rate limit.*|connection refused", {"page": "rate limit on tea"}, "connection refused"),
        ("rate limit", {"query": "SELECT * FROM a LIMIT 5", "limit": 5}, "Over the rate limit."),
        ("(?i)gateway timeout", {"command": "ls", "timeout": 30}, "Gateway Timeout"),
        (".*upstream", {"page": "x" * 1_000_000}, "upstream is down"),
        ("^Upstream rate limit", {"query": "SELECT 1 LIMIT 5"}, "Upstream rate limit while running SELECT 1 LIMIT 5"),
        ("Service (is )?unavailable", {"kind": "service"}, "Service unavailable"),
        ("HTTP 429", {"id": 14290}, "HTTP 429"),
        ("429", {"query": "shoes under $29"}, "HTTP 429"),
        (r"\b50[23]\b", {"query": "値"}, "HTTP 502"),
        ("upstream is down", {"upstream_id": 1}, "upstream is down"),
        ("HTTP 403", {"page": "http://example.com/d3@3/d3.js"}, "HTTP 403"),
        ("40[13]", {"page": "d3@3"}, "HTTP 403 for /d3%403"),
    ],
    ids=range(15),
)
def test_words_that_the_model_wrote_by_chance_hide_no_fault(pattern, sent, message):
    assert reports_fault(re.compile(pattern), message, [sent])


def test_the_user_is_told_once_that_a_match_did_not_count(caplog):
    for _ in range(2):
        assert not reports_fault(re.compile("deadline"), "Gateway deadline", [{"deadline": 30}])
    assert caplog.text.count("faults='deadline'") == 1
