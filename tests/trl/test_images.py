"""Images reach a vision model in training and evaluation, and a model that reads only text is refused."""

import json
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from agentenv_trl import AgentEnv, SetupError, Task, check, cli, evaluate, expert_dataset, read_traces, tool
from tests.support.training import call, make_trainer, tiny_model, tiny_tokenizer, train
from tests.support.vision import TASKS, Darkroom, gemma, grey, llava, qwen, smolvlm
from tests.support.vllm_server import use_scripted_server
from tests.support.worlds import probe_env
from tests.trl.test_plain_environments import ROWS

SHADES = [[10, 40], [], [70], [100, 130, 160]]


def developing(view):
    shades = SHADES[view.row % 4]
    return call("develop", shade=shades[view.turn]) if view.turn < len(shades) else "Done."


def watch(parts):
    """Returns a list that gets the ids and the images' shades of each forward pass that has a gradient."""
    pixels, seen = parts["tokenizer"].image_processor, []

    def record(module, args, kwargs):
        if torch.is_grad_enabled():
            values = kwargs.get("pixel_values", torch.zeros(0, 3, 1, 1)).flatten(0, -4)[:, 0, 0, 0]
            shades = (values[values != 0] * pixels.image_std[0] + pixels.image_mean[0]) * 255
            seen.append((kwargs["input_ids"], shades.round().int().tolist()))

    model = parts["model"]
    model.model.register_forward_pre_hook(record, with_kwargs=True)
    return seen


@pytest.mark.parametrize("rows", [1, 2, 4])
@pytest.mark.parametrize("make", [llava, gemma, smolvlm])
def test_each_rollout_learns_from_its_own_pictures_and_no_image_token_carries_loss(make, rows):
    parts = make()
    seen, image_token = watch(parts), parts["model"].config.image_token_id
    with AgentEnv.local(Darkroom, TASKS) as env:
        run = train(env, developing, rollouts=rows, gradient_accumulation_steps=4 // rows, path="eager", **parts)
    assert sum(len(ids) for ids, _ in seen) == 4
    for ids, shades in seen:
        counts = ((ids == image_token).sum(dim=1) // 4).tolist()
        assert shades == [shade for count in counts for shade in next(each for each in SHADES if len(each) == count)]
    batch = run.batches[0]
    assert (batch["completion_ids"] == image_token).sum() == 4 * 6
    assert not batch["tool_mask"][batch["completion_ids"] == image_token].any()
    assert run.log["grad_norm"] > 0


class Gallery(Darkroom):
    def observe(self) -> Image.Image:
        return grey(220)

    def on_reply(self, reply):
        return ["And this?", grey(250)] if len(self.replies) == 1 else None


def test_images_in_a_prompt_a_view_and_a_users_turn_come_in_order_also_in_a_second_segment():
    parts = llava()
    parts["tokenizer"].chat_template = parts["tokenizer"].tokenizer.chat_template = tiny_tokenizer().chat_template
    seen, tasks = watch(parts), [Task(id="t", prompt=["Look.", grey(190)])]
    with AgentEnv.local(Gallery, tasks, offer_end_turn=False) as env:
        run = train(env, [call("develop", shade=10), "One.", "Two."], rollouts=2, **parts)
    assert run.log["segments"] == 2
    assert seen[0][1] == [190, 220, 10, 190, 220, 10, 250] * 2


@pytest.mark.parametrize("sampler", ["auto", "trl"])
@pytest.mark.parametrize("make", [llava, gemma, smolvlm])
def test_a_model_that_really_samples_is_shown_the_picture(make, sampler):
    parts, shown = make(), []
    patches = next(module for module in parts["model"].modules() if isinstance(module, torch.nn.Conv2d))
    patches.register_forward_pre_hook(lambda *_: shown.append(torch.is_grad_enabled()))
    with AgentEnv.local(Gallery, TASKS) as env:
        trainer = make_trainer(env, None, max_completion_length=4, trainer_kwargs={"sampler": sampler}, **parts)
        trainer.train()
        assert set(shown) == {False, True}
        shown.clear()
        evaluate(env, parts["model"], tokenizer=parts["tokenizer"], limit=1, max_completion_length=4, progress=False)
    assert shown


@pytest.mark.parametrize(("make", "token"), [(smolvlm, "<image>"), (gemma, "<|image_pad|>"), (qwen, "<|video_pad|>")])
def test_a_sampled_image_token_ends_the_rollout(make, token):
    parts = make()
    with AgentEnv.local(Darkroom, TASKS) as env:
        run = train(env, [call("develop", shade=10), f"A {token} b"], **parts)
    assert (run.rewards, run.rollouts[0].completion[-1]["content"]) == ([0.5] * 4, "A ")


def test_an_image_token_that_the_model_or_a_task_spells_stays_text(monkeypatch):
    parts = smolvlm()
    seen, tokenizer = watch(parts), parts["tokenizer"].tokenizer
    spelled = [token for text in ("An <", "image> tag.<|im_end|>") for token in tokenizer.encode(text)]
    monkeypatch.setattr("tests.support.training.scripted_ids", lambda *_: spelled)
    with AgentEnv.local(Gallery, [Task(id="t", prompt="What is <image>?")], offer_end_turn=False) as env:
        run = train(env, [], rollouts=2, path="eager", **parts)
    ids, shades = seen[0]
    assert (run.rewards, shades[-1]) == ([0, 0], 250)
    assert (ids == parts["model"].config.image_token_id).sum() == 4 * len(shades)


@pytest.mark.parametrize("size", [(32, 16), (48, 48)])
def test_a_masked_rollouts_picture_does_not_pass_to_the_next(size):
    class Sized(Darkroom):
        @tool
        def develop(self, size: tuple[int, int]):
            """Make a picture."""
            return grey(100, size)

    def script(view):
        if view.turn == 0:
            return call("develop", size=(16, 32) if view.row else size)
        return "Done." if view.row else "x " * 3000

    def second_rows_logprobs(is_masked):
        options = {"mask_truncated_completions": is_masked, "num_iterations": 2, "max_completion_length": 200}
        with AgentEnv.local(Sized, TASKS) as env:
            run = train(env, script, path="eager", **options, **qwen())
        return run.batches[0]["old_per_token_logps"][1, : len(run.rollouts[1].ids)]

    assert torch.allclose(second_rows_logprobs(True), second_rows_logprobs(False), rtol=0, atol=1e-5)


def test_a_column_of_images_and_a_plain_tools_picture_give_trls_own_step():
    def camera() -> list:
        """Take a picture."""
        return [{"type": "image", "image": grey(90)}, {"type": "text", "text": "Here."}]

    def script(view):
        return "Done." + "!" * view.row if view.results else call("camera")

    options = {"tools": [camera], "reward_funcs": lambda completion_ids, **_: list(map(len, completion_ids))}
    env = SimpleNamespace(dataset=ROWS.map(lambda row: {"image": grey(30)}), factory=None)
    ours = train(env, script, trainer_kwargs=options | {"stop_at_tool_call": False}, **llava())
    theirs = train(env, script, "trl", trainer_kwargs=options, **llava())
    assert [rollout.ids for rollout in ours.rollouts] == [rollout.ids for rollout in theirs.rollouts]
    assert ours.log["grad_norm"] == pytest.approx(theirs.log["grad_norm"], rel=1e-4) != 0


def test_trls_own_trainer_gets_blocks():
    parts = llava()
    seen = watch(parts)
    with AgentEnv.local(Darkroom, [Task(id="t", prompt=["Look.", grey(190)])]) as env:
        train(env, [call("develop", shade=10)], "trl", rollouts=2, **parts)
    assert seen[0][1] == [190, 10] * 2


def test_vllm_goes_into_lockstep_at_the_first_image(caplog):
    parts = llava()
    with AgentEnv.local(Darkroom, TASKS) as env:
        trainer = make_trainer(env, None, steps=2, **parts)
        use_scripted_server(trainer, [call("develop", shade=10)], "auto").tokenizer = parts["tokenizer"].tokenizer
        sent = []

        def generate(prompts, images, **options):
            sent.append(images)
            turn = "Done.<|im_end|>" if images else trainer._renderer.turns.decode(trainer._renderer.turn_ids(CALL))
            ids = [parts["tokenizer"].tokenizer.encode(turn)] * len(prompts)
            return prompts, ids, [[[0.0]] * len(row) for row in ids], None, None

        trainer.vllm_generation.generate = generate
        trainer.train()
    assert "vLLM must be sent images" in caplog.text
    assert [images and len(images) for images in sent] == [None, 4] * 2
    assert trainer.run.rewards == [0.5] * 8


CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"function": {"name": "develop", "arguments": {"shade": 9}}}],
}


def test_a_vision_model_on_text_needs_no_lockstep(caplog):
    with probe_env() as env:
        train(env, None, max_completion_length=4, **llava())
    assert "lockstep" not in caplog.text


class Camera(Darkroom):
    @tool
    def shoot(self) -> Image.Image:
        """Take a picture."""
        return grey(1)


def test_a_model_that_reads_only_text_is_refused(tmp_path, capsys):
    tokenizer = tiny_tokenizer()
    for source, tasks in ((Camera, TASKS), (Gallery, TASKS), (Darkroom, [Task(id="t", prompt=[grey(1)])])):
        with AgentEnv.local(source, tasks) as env, pytest.raises(SetupError, match="Use a vision model"):
            make_trainer(env, [])
    with AgentEnv.local(Darkroom, TASKS) as env:
        assert (check(env, quick=True).ok, check(env, tokenizer)["images"].status) == (True, "failed")
        with pytest.raises(SetupError, match="reads only text"):
            train(env, [call("develop", shade=1)])
        with pytest.raises(SetupError, match="agentenv-trl train"):
            expert_dataset(env, llava()["tokenizer"])
    tiny_model(tokenizer).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    for command in ("check", "eval", f"train --output_dir {tmp_path}/run"):
        with pytest.raises(SystemExit) as exit_:
            cli.main([*command.split(), "catch", "-o", PICTURES, "--model", str(tmp_path / "model")])
        assert exit_.value.code
        assert "reads only text" in " ".join("".join(capsys.readouterr()).split())


PICTURES = "world_kwargs=" + json.dumps({"pictures": True})


def test_catch_in_pictures_goes_through_a_whole_run_and_its_folder_can_see(tmp_path):
    parts = smolvlm()
    parts["model"].save_pretrained(tmp_path / "model")
    parts["tokenizer"].save_pretrained(tmp_path / "model")
    sizes = "--warm_start_steps 2 --max_steps 1 --eval_games 4 --base_games 0 --max_completion_length 64"
    for line in (
        f"train catch --model {tmp_path}/model {sizes} --output_dir {tmp_path}/run",
        f"check catch --model {tmp_path}/run --quick --skip budget",
        f"eval catch --model {tmp_path}/run --limit 1 --max-completion-length 8",
    ):
        with pytest.raises(SystemExit) as exit_:
            cli.main([*line.split(), "-o", PICTURES])
        assert exit_.value.code == 0, line
    assert read_traces(tmp_path / "run")[0].transcript().prompt[-1]["content"][-1]["url"].startswith("data:image/png")


def test_a_trainer_saves_the_processor_with_the_borrowed_template(tmp_path):
    with AgentEnv.local(Gallery, TASKS) as env:
        make_trainer(env, [], **smolvlm()).save_model(str(tmp_path))
        assert check(env, str(tmp_path), quick=True)["images"].status == "passed"
