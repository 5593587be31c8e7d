"""How the report words a failure, and the flaw in a malformed call."""

import pytest

from agentenv_trl import AgentEnv, World, evaluate, read_traces
from agentenv_trl.chat.served import ServedTurn
from agentenv_trl.core.content import assistant_message
from agentenv_trl.inspect.reports.errors import flaw_in, headline_of


@pytest.mark.parametrize(
    ("text", "flaw"),
    [
        ('<tool_call>{"name": "a" "arguments": {}}</tool_call>', "not valid JSON: Expecting ',' delimiter."),
        ('<tool_call>{"name": "a", "arguments": {}}</tool_call><tool_call>{"name"', "never closed"),
        ('{"name": "a", "arguments": {}}</tool_call>', "never opened"),
        ('<think><tool_call></think><tool_call>{"arguments": {}}</tool_call>', 'no "name"'),
        ('<tool_call>{"name": "a", "arguments": 1}</tool_call>', 'no object as its "arguments"'),
        ('<tool_call>{"name": ' + "[" * 5000 + "</tool_call>", "nested too deeply"),
        ('{"name": "a", "parameters": {"b": }}', "not valid JSON: Expecting value."),
        ("<tool_call><function=a</tool_call>", "not in the form"),
        ("", "not in the form"),
        ('<tool_call><tool_call>\n{"name": "a", "arguments": {}}\n</tool_call>', "opened twice"),
        ("<tool_call>\n</tool_call>", "is empty"),
        ("<tool_call>river</tool_call>", "plain text"),
        ("<tool_call>run\n<arg_key>code</tool_call>", "not in the form"),
    ],
    ids=range(13),
)
def test_the_flaw_in_a_call_is_named(text, flaw):
    assert flaw in flaw_in(assistant_message(text))


def test_a_served_models_broken_arguments_are_named_and_shown_as_text():
    broken = '{"code": "print(1)"'
    calls = [{"function": {"name": "run", "arguments": text}} for text in ("", '{"code": "1"}', broken)]
    answer = {"choices": [{"message": {"content": None, "tool_calls": calls}, "finish_reason": "tool_calls"}]}
    turn = ServedTurn.of(answer, {"messages": []}, one_call=False, reads_calls=True)
    headline, *_, text = flaw_in(turn.message).splitlines()
    assert (headline, text) == ("The text of the arguments is not valid JSON: Expecting ',' delimiter.", broken)


@pytest.mark.parametrize(
    ("error", "headline"),
    [
        (KeyError("a"), "KeyError: 'a'"),
        (ValueError("two\n  lines"), "ValueError: two lines"),
        (ExceptionGroup("tasks", [OSError("down")]), "OSError: down"),
    ],
)
def test_a_crashs_message_is_found_in_its_traceback(tmp_path, error, headline):
    class Broken(World):
        def score(self, reply):
            raise error from RuntimeError("the cause")

    with AgentEnv.local(Broken, [{"id": "t", "prompt": "Go."}]) as env:
        evaluate(env, policy="random", rollouts=1, output=tmp_path, progress=False)
    assert headline_of(read_traces(tmp_path)[0]).endswith(headline)
