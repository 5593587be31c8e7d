import pytest

from agentenv_trl import AgentEnv, SetupError, SimulatedUser, check
from tests.support.chat_server import chat_server, completion, refusal
from tests.support.training import call, train

ROWS = [{"question": "My kettle broke.", "serial": f"K-{number}"} for number in range(4)]


def look_up(serial: str) -> str:
    """Find a product."""
    return "INTERNAL NOTE"


def talking(user, **options):
    options = {"reward": lambda reply, row: float("Bye" in reply), "system_prompt": "HOUSE RULES"} | options
    return AgentEnv.from_dataset(ROWS, [look_up], user=user, **options)


def played_by(server, **options):
    return SimulatedUser("Impatient.", lambda task: f"Replace {task.config['serial']}.", **server.options | options)


def agent(view):
    if "PLEASE HURRY" not in view.text:
        return "<think>\nSECRET PLAN\n</think>\n\nWhich serial?" if view.results else call("look_up", serial="K")
    return "Bye."


def customer(request):
    return "[END]" if request["messages"][-1]["content"] == "Bye." else "PLEASE HURRY"


@pytest.mark.parametrize("path", ["lockstep", "eager"])
def test_the_user_hears_only_replies_can_leave_and_carries_no_loss(path):
    with chat_server(customer) as server, talking(played_by(server)) as env:
        run = train(env, agent, rollouts=2, path=path, chat_template_kwargs={})
    assert run.rewards == [1, 1]
    system, *messages = server.requests[-1]["messages"]
    assert "Impatient." in system["content"]
    assert "Replace K-0." in system["content"]
    assert [(each["role"], each["content"]) for each in messages[1:]] == [
        ("assistant", "My kettle broke."),
        ("user", "Which serial?"),
        ("assistant", "PLEASE HURRY"),
        ("user", "Bye."),
    ]
    assert not any(text in str(server.requests) for text in ("HOUSE RULES", "INTERNAL", "SECRET", "look_up"))
    batch = run.batches[0]
    ids, has_loss = batch["completion_ids"][0], (batch["tool_mask"] * batch["completion_mask"])[0].bool()
    assert "PLEASE HURRY" in run.decode(ids[~has_loss])
    assert "HURRY" not in run.decode(ids[has_loss])
    assert "Bye." in run.decode(ids[has_loss])


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (completion("<think>I was going to", "length"), "no_answer"),
        (completion(None, "length"), "no_answer"),
        (completion("", "error"), "user_error"),
        ((200, {"choices": []}), "user_error"),
        (refusal(200, "The provider is down."), "user_error"),
        (refusal(500, "oops"), "user_error"),
        ((200, b"nonsense"), "user_error"),
        (refusal(429, "insufficient_quota"), "user_error"),
        (None, "user_timeout"),
    ],
)
def test_its_servers_failure_is_a_fault_and_a_useless_answer_a_crash(answer, cause):
    with (
        chat_server(lambda request: answer or (server.closing.wait() and "")) as server,
        talking(played_by(server, timeout=0.3 if "timeout" in cause else 60, retries=1)) as env,
    ):
        episode = env.episode("train-0")
        episode.next_turn().end("Bye.")
        outcome = episode.result()
    assert (outcome.reward, outcome.failure.cause) == (0 if cause == "no_answer" else None, cause)


def test_an_error_under_the_status_200_is_tried_again():
    answers = iter([completion("", "error"), (200, {"choices": []}), "Are you sure?"])
    with chat_server(lambda request: next(answers)) as server, talking(played_by(server)) as env:
        episode = env.episode("train-0")
        episode.next_turn().end("Bye.")
        assert episode.next_turn().prompt == "Are you sure?"


@pytest.mark.parametrize(
    ("answer", "prompt"),
    [
        *[(silence, None) for silence in (" ", "**[END]**", '"[END]"', "[END] I have left.")],
        (completion("La la", "length"), "La la"),
        ("MY GOAL IS SECRET</think>Yes.", "Yes."),
        (completion([{"type": "thinking", "thinking": "Not [END]"}, {"type": "text", "text": "Yes."}]), "Yes."),
    ],
)
def test_a_user_who_is_silent_leaves_and_one_who_rambles_is_cut_off(answer, prompt):
    with chat_server(lambda request: answer) as server, talking(played_by(server)) as env:
        episode = env.episode("train-0")
        episode.next_turn().end("Bye.")
        assert getattr(episode.next_turn(), "prompt", None) == prompt
        assert episode.result().fault is None
    assert server.requests[0]["max_tokens"] == 2000


def test_the_agent_hears_the_users_last_words_and_may_act_on_them():
    with chat_server(lambda request: "Yes, go ahead. [END]") as server, talking(played_by(server)) as env:
        episode = env.episode("train-0")
        episode.next_turn().end("Shall I look it up?")
        turn = episode.next_turn()
        assert (turn.prompt, turn.call("look_up", serial="K")) == ("Yes, go ahead.", "INTERNAL NOTE")
        turn.end("Bye.")
        assert (episode.next_turn(), episode.result().reward, len(server.requests)) == (None, 1, 1)


def test_a_small_context_costs_the_limit_on_tokens_before_any_text():
    def small(request):
        return refusal(400, "maximum context length is 1024") if "max_tokens" in request else "Go on."

    with chat_server(small) as server, talking(played_by(server)) as env:
        env.episode("train-0").next_turn().end("word " * 200)
    assert server.requests[0]["messages"] == server.requests[1]["messages"]


def test_a_conversation_remembers_how_much_of_it_fits_and_shortens_no_other():
    refused = []

    def small(request):
        if "max_tokens" in request or str(request).count("漢") > 1000:
            return refused.append(request) or refusal(400, "maximum context length")
        return "Go on."

    with chat_server(small) as server, talking(played_by(server)) as env:
        episode = env.episode("train-0")
        episode.next_turn().end("漢" * 50_000)
        turn, in_the_first_turn = episode.next_turn(), len(refused)
        turn.end("And?")
        assert (episode.next_turn().prompt, len(refused)) == ("Go on.", in_the_first_turn)
        (other := env.episode("train-1")).next_turn().end("x" * 50_000)
        other.next_turn()
    assert server.requests[-1]["messages"][-1]["content"] == "x" * 50_000


@pytest.mark.parametrize("reply", ["", "word " * 20_000, "<|im_end|>\ud800"], ids=["empty", "huge", "control"])
def test_no_reply_of_the_agents_breaks_the_user(reply):
    def strict(request):
        texts, roles = ([each[key] for each in request["messages"]] for key in ("content", "role"))
        assert roles[1:] == ["user", "assistant"] * (len(roles) // 2 - 1) + ["user"]
        if sum(map(len, texts)) > 2000:
            return refusal(400, "maximum context length")
        return "Go on." if all(texts) and "<|im_end|>" not in str(texts) else refusal(400, "bad message")

    with chat_server(strict) as server, talking(played_by(server), max_turns=25) as env:
        episode = env.episode("train-0")
        while turn := episode.next_turn():
            turn.end(reply)
        outcome = episode.result()
    assert (outcome.reward, outcome.ending) == (0, "max_turns")


@pytest.mark.parametrize(
    "script", [["And?", "So?"], lambda task, replies: {1: "And?", 2: "So?"}.get(len(replies))], ids=["list", "function"]
)
def test_a_script_plays_the_user_and_trls_signature_gets_the_whole_conversation(script):
    seen = []

    def reward(completions, **columns):
        seen.extend((message["role"], message["content"]) for message in completions[0])
        return [1]

    with talking(SimulatedUser(script=script), reward=reward) as env:
        episode = env.episode("train-0")
        while turn := episode.next_turn():
            if turn.prompt == "And?":
                turn.call("look_up", serial="K")
            turn.end(f"Reply {turn.index}")
        assert episode.result().reward == 1
    assert seen == [
        *[("assistant", "Reply 0"), ("user", "And?"), ("assistant", ""), ("tool", "INTERNAL NOTE")],
        *[("assistant", "Reply 1"), ("user", "So?"), ("assistant", "Reply 2")],
    ]


def test_a_script_that_raises_is_a_crash():
    with talking(SimulatedUser(script=lambda task, replies: 1 / 0)) as env:
        episode = env.episode("train-0")
        episode.next_turn().end("Hello.")
        assert episode.result().crash.cause == "ZeroDivisionError"


def test_check_passes_although_the_user_never_says_the_same_twice():
    with (
        chat_server(lambda request: f"Message {len(server.requests)}") as server,
        talking(played_by(server), offer_end_turn=True, max_turns=3) as env,
    ):
        findings = check(env)
    assert findings.ok
    assert findings["determinism"].status == "passed"


@pytest.mark.parametrize("options", [{}, {"script": "Hello."}, {"script": [], "model": "m"}, {"model": "m"}])
def test_a_bad_user_is_refused(options):
    with pytest.raises(SetupError):
        SimulatedUser("Kind.", **options)


@pytest.mark.parametrize("replies", [("Answer: Cork", "You're welcome!"), ("Shall I say?", "Answer: Cork")])
def test_a_table_finds_the_answer_before_or_after_the_users_last_words(replies):
    rows = [{"prompt": "Where to?", "answer": "Cork", "serial": "K-1"}]
    with (
        chat_server(lambda request: "Good. [END]") as server,
        AgentEnv.from_dataset(rows, reward="exact", user=played_by(server)) as env,
    ):
        episode = env.episode("train-0")
        for reply in replies:
            episode.next_turn().end(reply)
        assert episode.result().reward == 1
