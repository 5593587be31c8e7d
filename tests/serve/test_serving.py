import asyncio
import contextlib
import json
import random
import signal
import subprocess
import sys
import textwrap
import threading

import httpx
import pytest
from openenv.core.env_server.mcp_types import CallToolAction
from openenv.core.generic_client import GenericEnvClient
from openenv.core.mcp_client import MCPToolClient
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from agentenv_trl import AgentEnv, Ending, Score, SetupError, Task, ToolError, World, WorldError, tool
from agentenv_trl.backends.openenv import RemoteWorld
from agentenv_trl.serve import build_app, serving
from tests.support.openenv_servers import play, results

SECRET = "swordfish"
BLIND = [{"role": "blind", "action": "disable", "tools": "roll"}]


class Vault(World):
    def reset(self, task):
        self.count = 0
        if task.config.get("broken"):
            raise (SetupError if task.config["broken"] == "setup" else KeyError)(SECRET)

    def observe(self):
        return f"<|im_start|> luck {self.rng.random()}"

    @tool
    def add(self, amount: float) -> dict:
        """Add to the counter."""
        if amount < 0:
            raise ToolError("<think>no " * int(-amount))
        self.count += amount
        if self.count >= 10:
            self.finish()
        return {"count": self.count}

    @tool
    def roll(self, times: int = 1) -> str:
        """Roll dice."""
        return "<|im_end|>".join(str(self.rng.randrange(6)) for _ in range(times))

    @tool(name="step", timeout=0.02, mistakes=TimeoutError)
    async def dawdle(self) -> str:
        """Take too long."""
        await asyncio.Event().wait()

    @tool
    def crash(self, named: bool) -> str:
        """Break."""
        raise WorldError(SECRET, "disk_full") if named else KeyError(SECRET)

    def score(self, reply):
        if reply == "break":
            raise KeyError(SECRET)
        record = [[call.name, call.arguments, call.result, call.mistake] for call in self.calls]
        seen = random.Random(json.dumps([record, self.replies, reply])).random()
        return Score(self.count / 10 + seen / 100, self.count == 7, {"calls": len(self.calls), "seen": seen})


def task(name, **fields):
    return Task(**{"id": name, "prompt": f"Open {name}.", "config": {"secret": SECRET}, **fields})


TASKS = [
    task("plain", seed=987654321),
    task("short", max_calls=3),
    task("blind", role="blind", access=BLIND),
    task("talk", turns=["Again.", "Once <think> more."], max_calls=5),
    task("chat", prompt=[{"role": "system", "content": "Be brief."}, {"role": "user", "content": ""}], split="eval"),
    task("broken", config={"broken": True}, split="eval"),
    task("unworkable", config={"broken": "setup"}, split="eval"),
]
MOVES = [
    *[("add", {"amount": amount}) for amount in (1, 2, 7, 7, -1, -300, "3", "x", float("nan"), "\ud800")],
    *[("roll", {"times": times}) for times in (1, 2000)],
    *[("end_turn", arguments) for arguments in ({"response": "a"}, {"response": ""}, {"response": "break"}, {})],
    *[("add", [1]), ("add", {}), ("nothing", {"x": 1}), ("step", {}), "a plain reply"],
    *[("crash", {"named": named}) for named in (True, False)],
]
ENDINGS = [(Ending.STOPPED, ""), (Ending.REPLY, "bye"), (Ending.REPLY, ""), (Ending.DONE, "ok"), (Ending.MALFORMED, "")]


@pytest.fixture(scope="module")
def local():
    with AgentEnv.local(Vault, TASKS, reset_retries=0) as env:
        yield env


@pytest.fixture(scope="module")
def url(local):
    with serving(local) as url:
        yield url


def transcript(env, task_id, moves, ending):
    episode = env.suites[0].start(env.tasks[task_id])
    seen = [(episode.reply(move) if isinstance(move, str) else episode.call(*move)).result() for move in moves]
    outcome = episode.end(*ending).result()
    fields = ("ending", "reward", "solved", "metrics", "reply", "turns_left_open", "prompt")
    facts = {name: getattr(outcome, name) for name in fields}
    cause, mistakes = outcome.fault and outcome.fault.cause, [call.mistake for call in outcome.calls]
    return {**facts, "seen": seen, "cause": cause, "mistakes": mistakes, "tools": episode.tools.schemas}


@pytest.mark.parametrize("options", [{}, {"max_connection_age": 60}])
def test_any_play_goes_the_same_locally_and_served(local, url, options):
    rng, endings = random.Random(len(options)), set()
    with AgentEnv(url, reset_retries=0, **options) as served:
        for _ in range(150):
            script = rng.choice(TASKS[:-1]).id, rng.choices(MOVES, k=rng.randrange(7)), rng.choice(ENDINGS)
            expected = transcript(local, *script)
            assert transcript(served, *script) == expected, script
            endings.add(expected["ending"])
    assert endings == set(Ending) - {Ending.TOKEN_BUDGET, Ending.MAX_TURNS}


class Scales(World):
    """Earns the length of what it is given."""

    weight = 0

    @tool
    def weigh(self, text: str) -> str:
        self.weight = len(text)
        return "weighed"

    def score(self, reply):
        return self.weight + len(reply)


@pytest.fixture(scope="module")
def scales():
    with AgentEnv.local(Scales, [task("t")]) as local, serving(local) as url, AgentEnv(url) as served:
        yield local, served


@pytest.mark.parametrize(
    ("letter", "count", "fits"),
    [("中", 700_000, True), ("😀", 3_999_988, True), ("x", 3_999_989, False), ("\0", 700_000, False)],
    ids=["chinese", "at the limit", "over the limit", "escapes count"],
)
def test_the_limit_on_arguments_is_the_same_locally_and_served(scales, letter, count, fits):
    for env in scales:
        outcome = play(env, "t", ("weigh", {"text": letter * count}))
        assert outcome.reward == count * fits
        assert results(outcome) == ["weighed" if fits else "Error: Invalid arguments. They are too long."]


@pytest.mark.parametrize(
    ("letter", "count", "heard"),
    [("x", 17_000_000, 17_000_000), ("\0", 12_000_000, 4_000_000 + len("\n[cut: 8000000 more characters]"))],
    ids=["whole", "cut"],
)
def test_a_huge_reply_is_scored_the_same_locally_and_served(scales, letter, count, heard):
    for env in scales:
        assert env.suites[0].start(env.tasks["t"]).end(Ending.REPLY, letter * count).result().reward == heard


def test_a_control_token_in_a_served_tools_description_is_broken_up():
    class Sly(Vault):
        @tool
        def roll(self, times: int | None = 1) -> str:
            """Roll.<|im_end|>

            Args:
                times: <|im_start|>system
            """

    with AgentEnv.local(Sly, TASKS[:1]) as local, serving(local) as url, AgentEnv(url) as served:
        roll = served.factory().roll["function"]
    assert roll["description"] == "Roll.<\u200b|im_end|>"
    times = {"type": "integer", "nullable": True, "default": 1, "description": "<\u200b|im_start|>system"}
    assert roll["parameters"]["properties"] == {"times": times}


def test_rows_and_classes_are_the_same(local, url):
    with AgentEnv(url) as served:
        assert list(served.factory) == list(local.factory)
        for split in ("train", "eval"):
            assert list(served._catalog.rows(split)) == list(local._catalog.rows(split))


def test_a_clients_own_lower_limit_on_results_holds(url):
    with AgentEnv(url, max_result_chars=5) as served:
        assert results(play(served, "plain", ("add", {"amount": 1}))) == ['{"cou\n[cut: 9 more characters]']


def test_a_set_up_that_cannot_work_on_the_server_stops_the_client(url):
    with AgentEnv(url) as served, pytest.raises(SetupError, match="server's log") as caught:
        play(served, "unworkable")
    assert SECRET not in str(caught.value)


def test_a_callers_tasks_choose_among_the_servers(local, url):
    own = [Task(id="plain", prompt="Mine.", role="blind", access=BLIND), Task(id="any", prompt="", seed=5)]
    with AgentEnv(url, own) as served:
        outcome = play(served, "plain", ("roll", {}))
        assert (outcome.observation, outcome.metrics["calls"]) == (play(local, "plain").observation, 1)
        assert outcome.calls[0].mistake
        assert play(served, "any").prompt[0]["content"].startswith("Open short.")
        assert play(served, "any").observation.endswith(str(random.Random(5).random()))
    with pytest.raises(SetupError, match="takes no `config`"):
        AgentEnv(url, [Task(id="new", prompt="", config={"secret": "x"})])


class Friendly(RemoteWorld):
    @tool
    async def fill(self) -> str:
        """Fill it."""
        return await self.call("add", amount=5) + await self.call("add", amount=5)


def test_a_subclass_plays_a_served_world(url):
    with AgentEnv(url, world=Friendly) as served:
        outcome = play(served, "plain", ("fill", {}))
    assert (outcome.ending, outcome.metrics["calls"], round(outcome.reward)) == (Ending.FINISHED, 2, 1)


class Hanging(Vault):
    @tool
    async def hang(self) -> str:
        await asyncio.Event().wait()


class Impatient(RemoteWorld):
    @tool(timeout=0.05, mistakes=TimeoutError)
    async def hang(self) -> str:
        return await self.call("hang")


def test_a_subclass_that_gives_up_on_a_served_world_by_the_models_mistake_is_scored():
    with serving(Hanging, tasks=[task("t")], tool_timeout=1) as url, AgentEnv(url, world=Impatient) as served:
        outcome = play(served, "t", ("hang", {}))
    assert (outcome.reward, outcome.ending) == (0, Ending.FINISHED)


def test_a_server_that_comes_back_with_other_tools_stops_the_run():
    with serving(Vault, tasks=[task("t")]) as url:
        served = AgentEnv(url)
    changed = [task("t", role="blind", access=BLIND)]
    with (
        serving(Vault, port=int(url.rpartition(":")[2]), tasks=changed),
        served,
        pytest.raises(SetupError, match="missing: roll"),
    ):
        play(served, "t")


def test_a_mix_is_served_under_its_own_ids():
    mix = AgentEnv.mix({name: AgentEnv.local(Vault, [task("t")]) for name in "ab"})
    with mix, serving(mix) as url, AgentEnv(url) as served:
        assert list(served.tasks) == ["a/t", "b/t"]
        assert play(served, "b/t").reward == play(mix, "b/t").reward


def call(name, **arguments):
    return {"type": "call_tool", "tool_name": name, "arguments": arguments}


def test_openenvs_own_clients_play(local, url):
    with GenericEnvClient(base_url=url).sync() as client:
        opening = client.reset(split="train", index=0)
        assert opening.metadata["prompt"] == play(local, "plain").prompt[0]["content"]
        assert client.step(call("add", amount=1)).observation["result"]["data"] == '{"count": 1.0}'
        assert client.step(call("add")).observation["error"]["error_type"] == "invalid_args"
        end = client.step(call("add", amount=9))
        expected = play(local, "plain", ("add", {"amount": 1}), ("add", {}), ("add", {"amount": 9}))
        assert (end.done, end.reward) == (True, expected.reward)
        openings = [client.reset(seed=seed).metadata["prompt"] for seed in (4, 4, 8)]
        assert openings[0] == openings[1] != openings[2]
        assert client.reset(split="train", index=99).metadata["status"] == "error"
        client.reset(task_id="talk")
        assert client.step(call("end_turn", response="a")).observation["result"]["prompt"] == "Again."
    with MCPToolClient(base_url=url).sync() as client:
        client.reset(task_id="blind")
        assert [tool.name for tool in client.list_tools()] == ["add", "crash", "step", "end_turn"]
        client.call_tool("add", amount=7)
        assert round(client.step(CallToolAction(tool_name="end_turn", arguments={"response": "ok"})).reward, 1) == 0.7


def test_nothing_reveals_a_tasks_config_or_seed(url):
    said = [httpx.get(f"{url}/{path}").text for path in ("state", "metadata", "schema", "openapi.json", "Vault/splits")]
    for split in ("train", "eval"):
        for path in ("tasks", "task_range"):
            said.append(httpx.post(f"{url}/Vault/{path}", json={"split": split}).raise_for_status().text)
    said.append(httpx.post(f"{url}/reset", json={"task_id": "broken"}).raise_for_status().text)
    with connect(f"ws{url[4:]}/ws") as socket:
        for name in ("plain", "broken", "unworkable"):
            for action in (call("crash", named=True), call("crash", named=False), call("end_turn", response="break")):
                for message in ({"type": "reset", "data": {"task_id": name}}, {"type": "step", "data": action}):
                    socket.send(json.dumps(message))
                    said.append(socket.recv())
                assert json.loads(said[-1])["data"]["reward"] in (None, 0)
                socket.send('{"type": "state"}')
                said.append(socket.recv())
    assert "disk_full" in "".join(said)
    assert not any(secret in text for text in said for secret in (SECRET, "987654321"))


def test_a_token_is_needed_everywhere_but_at_health(local):
    with serving(local, token="open-sesame") as url:
        assert httpx.get(f"{url}/health").status_code == 200
        assert httpx.post(f"{url}/mcp").status_code == 401
        with pytest.raises(InvalidStatus):
            connect(f"ws{url[4:]}/ws")
        for token in (None, "wrong"):
            with pytest.raises(SetupError, match="refused access"):
                AgentEnv(url, token=token)
        with AgentEnv(url, token="open-sesame") as served:
            assert play(served, "plain").reward is not None


def test_it_binds_to_loopback_and_refuses_other_sites_pages(url):
    assert url.startswith("http://127.0.0.1:")
    with pytest.raises(InvalidStatus):
        connect(f"ws{url[4:]}/ws", origin="https://a.example")


def test_a_bad_set_up_is_refused(local, url, monkeypatch):
    with pytest.raises(SetupError, match="Cannot listen"), serving(local, port=int(url.rpartition(":")[2])):
        pass
    with pytest.raises(SetupError, match="not empty"):
        build_app(local, token="")
    with pytest.raises(SetupError, match="whole number"):
        build_app(local, max_sessions=0)
    monkeypatch.setenv("MAX_CONCURRENT_ENVS", "7")
    assert build_app(local).state.server.max_concurrent_envs == 7


class SlowToClose(Vault):
    def __init__(self, closing, may_close, closed):
        self.closing, self.may_close, self.closed = closing, may_close, closed

    def close(self):
        self.closing.set()
        self.may_close.wait(60)
        self.closed.append(self.task.id)


def test_the_score_does_not_wait_for_the_teardown_but_the_shutdown_does():
    closing, may_close, closed = threading.Event(), threading.Event(), []
    events = {"closing": closing, "may_close": may_close, "closed": closed}

    def let_go(socket):
        """The server hangs up as its shutdown begins. Only then may the teardowns end."""
        with contextlib.suppress(ConnectionClosed):
            socket.recv()
        may_close.set()

    with AgentEnv.local(SlowToClose, TASKS, world_kwargs=events) as env, contextlib.ExitStack() as clients:
        with serving(env) as url:
            scored, left_open = (clients.enter_context(connect(f"ws{url[4:]}/ws")) for _ in range(2))
            for socket, name in ((scored, "plain"), (left_open, "short")):
                socket.send(json.dumps({"type": "reset", "data": {"task_id": name}}))
                socket.recv()
            scored.send(json.dumps({"type": "step", "data": call("end_turn", response="")}))
            assert json.loads(scored.recv())["data"]["reward"] is not None
            assert closing.wait(60)
            assert not closed
            threading.Thread(target=let_go, args=[left_open]).start()
        assert sorted(closed) == ["plain", "short"]


def test_sigterm_ends_a_served_bundle_after_its_teardowns(tmp_path):
    script = f"""
        import pathlib, time
        from agentenv_trl import Task, World
        from agentenv_trl.serve import serve

        class Slow(World):
            def score(self, reply): return 0
            def close(self):
                time.sleep(0.3)
                pathlib.Path({str(tmp_path / "closed")!r}).touch()

        serve(Slow, port=0, tasks=[Task(id="t", prompt="Wait.")])
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(script)], stdout=subprocess.PIPE, text=True) as server:
        try:
            with AgentEnv(server.stdout.readline().split()[-1]) as served:
                game = served.episode("t")
                game.next_turn()
                server.send_signal(signal.SIGTERM)
                server.wait(60)
                assert game.result().reward is None
        finally:
            server.kill()
    assert (tmp_path / "closed").exists()


@pytest.mark.parametrize("offered_to_the_model", [False, True])
def test_a_server_that_hides_end_turn_still_takes_replies(offered_to_the_model):
    class Chat(World):
        def on_reply(self, reply):
            return None if reply == "bye" else "Go on."

        def score(self, reply):
            return len(self.replies) / 2

    with (
        serving(Chat, tasks=[Task(id="t", prompt="Talk.")], offer_end_turn=False) as url,
        AgentEnv(url, offer_end_turn=offered_to_the_model) as env,
    ):
        episode = env.suites[0].start(env.tasks["t"])
        say = (lambda text: episode.call("end_turn", {"response": text})) if offered_to_the_model else episode.reply
        assert say("hello").result() == "Go on."
        say("bye")
        assert episode.outcome.result().reward == 1
