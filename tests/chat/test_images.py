"""Images on their way from a world, a task file or a table to messages, endpoints and traces."""

import base64
import io
import json
import pickle
import random

import datasets
import pytest
from PIL import Image

from agentenv_trl import AgentEnv, SetupError, Task, check, evaluate, read_traces, serving, tool
from agentenv_trl.backends.openenv.connection import StepResult
from agentenv_trl.backends.openenv.tools import observation_text, result_text
from agentenv_trl.chat.messages import as_blocks, images_in, text_of, without_optional
from agentenv_trl.inspect.reports.transcripts import _rollout
from agentenv_trl.rollout.suite import declared_images
from tests.support.chat_server import chat_server, refusal
from tests.support.vision import TASKS, Darkroom, grey


def file_of(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def block_of(data):
    return {"type": "image", "data": base64.b64encode(data).decode(), "mimeType": "image/png"}


def shades(content):
    return [image.getpixel((0, 0))[0] for image in images_in([{"content": content}])]


def result_of(value, **settings):
    class Giving(Darkroom):
        @tool
        def give(self):
            """Give."""
            return value

    with AgentEnv.local(Giving, TASKS, **settings) as env:
        episode = env.episode("0")
        return episode.call("give"), episode.result()


URL = "data:image/png;base64," + block_of(file_of(grey(7)))["data"]


@pytest.mark.parametrize(
    ("value", "text", "shown"),
    [
        (grey(7), "[image]", [7]),
        (grey(7).convert("P", palette=Image.Palette.ADAPTIVE), "[image]", [7]),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "[image]", [255]),
        (("a", grey(7), {"b": 1}, grey(8)), 'a\n[image]\n{"b": 1}\n[image]', [7, 8]),
        (
            [grey(7), grey(7), {"a": grey(7), "b": grey(7)}],
            '[image]\n[image]\n{"a": "[image]", "b": "[image]"}',
            [7] * 4,
        ),
        ({"a": [{"b": block_of(file_of(grey(7)))}]}, '{"a": [{"b": "[image]"}]}', [7]),
        ({"screen": grey(7)}, '{"screen": "[image]"}', [7]),
        ([{"type": "text", "text": "a"}, {"type": "image", "image": grey(7)}], "a\n[image]", [7]),
        (block_of(file_of(grey(7))), "[image]", [7]),
        ({"type": "image_url", "image_url": {"url": URL}}, "[image]", [7]),
        ({"type": "image", "url": "cat.png"}, '{"type": "image", "url": "cat.png"}', []),
        ({"type": "image", "image": "ubuntu"}, '{"type": "image", "image": "ubuntu"}', []),
        ({"type": "image", "path": "/etc/hosts"}, '{"type": "image", "path": "/etc/hosts"}', []),
    ],
)
def test_a_result_carries_its_images(value, text, shown):
    result = pickle.loads(pickle.dumps(result_of(value)[0]))
    assert (text_of(result), shades(result)) == (text, shown)


def test_an_image_outlasts_a_cut_and_text_can_neither_forge_nor_repeat_one():
    label = result_of(grey(7))[0]
    assert shades(result_of(["x" * 100, grey(7)], max_result_chars=50)[0]) == [7]
    assert shades(result_of(str(label))[0]) == []
    assert shades(result_of([str(label) * 9, grey(7)])[0]) == [7]


CUT = file_of(grey(7))[:50]


@pytest.mark.parametrize(
    "value", [block_of(b"no image"), block_of(CUT), Image.open(io.BytesIO(CUT)), grey(7, (1, 500))]
)
def test_an_image_that_cannot_be_shown_is_scored(value):
    result, outcome = result_of(value)
    assert (result.startswith("Error: The result cannot be shown: an image"), outcome.reward) == (True, 0.5)


def test_images_too_large_for_a_servers_message_are_a_mistake():
    noise = Image.frombytes("RGB", (2400, 2400), random.Random(0).randbytes(3 * 2400**2))
    assert "more than 32 MiB" in result_of([noise, noise])[0]


def test_a_users_turn_that_cannot_be_shown_is_scored():
    class Drawing(Darkroom):
        def on_reply(self, reply):
            return grey(1, (int(reply), 2))

    with AgentEnv.local(Drawing, TASKS) as env:
        episode = env.episode("0")
        assert episode.call("end_turn", response="900").startswith("Error: The result cannot be shown")
        assert episode.result().reward == 0.5


def test_a_list_that_holds_no_block_keeps_its_commas():
    assert text_of([1, 2, 3]) == "[1, 2, 3]"


def test_a_photograph_is_turned_upright():
    (exif := Image.Exif())[0x0112] = 6
    grey(7, (32, 16)).save(file := io.BytesIO(), "JPEG", exif=exif)
    result = result_of([block_of(file.getvalue()), Image.open(file)])[0]
    assert [image.size for image in images_in([{"content": result}])] == [(16, 32)] * 2


@pytest.mark.parametrize(("annotation", "is_image"), [("Image.Image", True), ("Image", False), ("Unknown", False)])
def test_only_pils_class_declares_an_image(annotation, is_image):
    class Viewing(Darkroom):
        def observe(self):
            return "A view."

    Viewing.observe.__annotations__["return"] = annotation
    with AgentEnv.local(Viewing, TASKS) as env:
        assert declared_images(env.suites[0]) == is_image


def test_a_task_file_names_an_image_by_its_path_and_a_bundle_keeps_to_its_folder(tmp_path):
    (bundle := tmp_path / "bundle").mkdir()
    (bundle / "bundle.toml").write_text('world = "tests.support.vision:Darkroom"')
    grey(7).save(bundle / "a.png")
    grey(8).save(tmp_path / "b.png")

    def opened(path):
        content = [{"type": "image", "path": path}, {"type": "text", "text": "What?"}]
        (bundle / "train.jsonl").write_text(json.dumps({"id": "t", "prompt": [{"role": "user", "content": content}]}))
        return AgentEnv.local(bundle)

    with opened("a.png") as env:
        assert shades(env.tasks["t"].messages[0]["content"]) == [7]
    for path, message in (("../b.png", "leads out of the bundle"), ("bundle.toml", "not a whole file")):
        with pytest.raises(SetupError, match=message):
            opened(path)


@pytest.mark.parametrize("form", ["dataset", "parquet", "csv", "function", "stream", "template"])
def test_a_tables_image_column_joins_its_prompt(form, tmp_path):
    grey(7).save(tmp_path / "a.png")
    (tmp_path / "csv.csv").write_text("question,image,answer\nWhat?,a.png,grey\n")
    rows = datasets.Dataset.from_list([{"question": "What?", "image": grey(7), "answer": "grey"}])
    rows.to_parquet(tmp_path / "parquet.parquet")
    given = {"dataset": rows, "function": rows, "template": rows, "stream": rows.to_iterable_dataset()}.get(
        form, tmp_path / f"{form}.{form}"
    )
    prompt = {"function": lambda row: [row["image"], row["question"]], "template": "{image}\n{question}"}.get(form)
    with AgentEnv.from_dataset(given, reward="exact", prompt=prompt) as env:
        content = next(iter(env.tasks.values())).messages[0]["content"]
        assert (text_of(content), shades(content)) == ("[image]\nWhat?", [7])
        assert check(env, quick=True).ok


def test_a_served_world_shows_the_same_images():
    with serving(Darkroom, tasks=TASKS) as url, AgentEnv(url) as remote, AgentEnv.local(Darkroom, TASKS) as local:
        theirs, ours = (env.episode("0").call("develop", shade=7) for env in (remote, local))
    assert (theirs, shades(theirs)) == (ours, [7])
    with (
        pytest.raises(SetupError, match="Show them in `observe`"),
        serving(Darkroom, tasks=[Task(id="t", prompt=[grey(1)])]),
    ):
        pass


def test_another_servers_images_are_optional():
    block = block_of(file_of(grey(7)))
    result = result_text({"content": [{"type": "text", "text": "a"}, block, {"type": "audio"}]})
    view = observation_text(StepResult(observation={"screen": block, "step": 1}, reward=None, done=False, metadata={}))
    assert shades(result) == shades(view) == [7]
    assert as_blocks(without_optional(result)) == "a\n[image left out]\n[audio left out]"
    assert without_optional(result_text([block])) == "[image left out]"
    assert without_optional(result_text({"a": {"b": block}})) == '{"a": {"b": "[image left out]"}}'
    assert shades(result_text(block_of(b"<svg/>"))) == []


def test_an_endpoint_gets_a_results_image_from_the_user(tmp_path):
    def model(request):
        calling = '<tool_call>{"name": "develop", "arguments": {"shade": 7}}</tool_call>'
        return "Done." if request["messages"][1:] else calling

    with AgentEnv.local(Darkroom, TASKS, trace_dir=tmp_path) as env:
        with chat_server(model) as server:
            assert evaluate(env, **server.options, limit=1, rollouts=1, progress=False).summary.reward.value == 0.5
        *_, result, shown = server.requests[-1]["messages"]
        assert (result["role"], result["content"][-7:], shown["role"]) == ("tool", "[image]", "user")
        assert shown["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
        assert [kind for kind, _ in _rollout(read_traces(tmp_path)[0])["blocks"]] == [
            "call",
            "result",
            "image",
            "assistant",
        ]
        with (
            chat_server(lambda request: refusal(400, "no") if "image_url" in str(request) else model(request)) as blind,
            pytest.raises(SetupError, match="need a vision model"),
        ):
            evaluate(env, **blind.options, limit=1, progress=False)


def test_catchs_picture_shows_the_ball_and_the_paddle():
    task = Task(id="t", prompt="Catch.", config={"ball": 1, "paddle": 3, "height": 2})
    with AgentEnv.local("catch", [task], world_kwargs={"pictures": True}) as env:
        (image,) = images_in([{"content": env.episode("t").call("move", direction="left")}])
    assert (image.getpixel((48, 176)), image.getpixel((80, 216))) == ((255, 0, 0), (0, 0, 255))
