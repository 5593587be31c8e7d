"""The transformers sampler against TRL's own generation, and the choice between them."""

import functools
import gc
import itertools
import random
from unittest import mock

import pytest
import torch
from peft import LoraConfig
from trl import GRPOTrainer

from agentenv_trl import AgentEnv, AgentGRPOTrainer, SetupError
from agentenv_trl.chat.models import evaluation_mode
from agentenv_trl.modeling import attention
from agentenv_trl.rollout.loop import together
from agentenv_trl.sampling import kv_cache
from agentenv_trl.sampling import transformers as ours
from agentenv_trl.sampling.base import SampleRequest
from agentenv_trl.sampling.drafting import Drafter
from agentenv_trl.sampling.kv_cache import KVCache
from agentenv_trl.sampling.transformers import Distribution, TransformersSampler, generate_plainly, why_no_cache
from agentenv_trl.worlds.wordle import reduced_tasks
from tests.support.models import FAMILIES, tiny
from tests.support.training import make_trainer, tiny_model, tiny_tokenizer, train
from tests.support.wordle_player import assert_same_games, greedy_wordle, logprob_errors, wordle_player
from tests.support.worlds import probe_env


def small(kind, **options):
    return tiny(kind, 50, window=5, initializer_range=0.3, **options)


def test_greedy_wordle_is_the_same_as_through_trl(monkeypatch):
    monkeypatch.setattr(TransformersSampler, "gives_logprobs", True)  # This puts them in the batch, to be compared.
    cached, lockstep = greedy_wordle(*wordle_player())
    assert_same_games(cached, lockstep)
    assert logprob_errors(cached).max() < 1e-4
    assert "sampling_per_token_logps" not in lockstep.batches[0]


def converse(model, distribution, rollouts=9, cached=True):
    """Rollouts with shared prompts and uneven turns, some of which rewrite their history. Gives every turn."""
    sampler = TransformersSampler(model, distribution)

    async def rollout(number):
        ids, turns, handle = [3 + number % 3] * 4 + list(range(7, 10 + 15 * (number % 3))), [], sampler.open()
        for turn in range(1 + number % 4):
            request = SampleRequest(
                handle, ids, 2 + (number + turn) % 5, lambda ids: ids[-1] % 7 == 0, number + turn, []
            )
            if cached:
                sampled = await sampler.sample(request)
            else:
                (sampled,) = await sampler.call(functools.partial(generate_plainly, model, distribution, [request]))
            turns.append((ids, sampled))
            kept = {4: ids[:6], 2: ids[:-2], 1: ids[:-1]}.get((number + turn) % 5, ids + sampled.ids)
            ids = kept + [20 + turn] * (1 + 11 * (number % 2))
        sampler.close(handle)
        return turns

    async def two_waves():  # The second takes over the rows of the first.
        return [turns for wave in (0, 1) for turns in await together(map(rollout, range(wave, rollouts, 2)))]

    with evaluation_mode(model):
        return [turn for turns in sampler.run(two_waves()) for turn in turns], sampler


@pytest.mark.parametrize("kind", [*FAMILIES, "gpt2"])
@pytest.mark.parametrize("prefill_tokens", [16, 2048])
def test_cached_turns_match_a_fresh_forward_pass(kind, prefill_tokens, monkeypatch):
    monkeypatch.setattr(ours, "_PREFILL_TOKENS", prefill_tokens)
    monkeypatch.setattr(kv_cache, "_READ_TOKENS", 4)
    monkeypatch.setattr(attention, "_MOST_SCORES", 1000)
    model = small(kind).to("cuda" if torch.cuda.is_available() else "cpu")
    with evaluation_mode(model):
        assert why_no_cache(model) is None
        for prompt, sampled in converse(model, Distribution(temperature=0.7))[0]:
            logits = (
                model(torch.tensor([prompt + sampled.ids], device=model.device)).logits[0, len(prompt) - 1 : -1].cpu()
            )
            fresh = (logits / 0.7).log_softmax(-1).gather(-1, torch.tensor(sampled.ids)[:, None])[:, 0]
            assert sampled.logprobs == pytest.approx(fresh.tolist(), abs=1e-4)
    assert model.training


def test_a_seed_gives_the_same_tokens_in_any_batch_and_without_the_cache():
    model, distribution = small("llama"), Distribution(1.3, top_k=20, top_p=0.9, min_p=0.01, repetition_penalty=1.2)
    cached, plain = ([turn.ids for _, turn in converse(model, distribution, cached=way)[0]] for way in (True, False))
    assert cached == plain


def test_tokens_are_drawn_at_their_probabilities():
    chances = torch.tensor([0.0, 0.5, 0.3, 0.0, 0.15, 0.05])
    requests = [SampleRequest(0, [], 1, bool, seed, []) for seed in range(4000)]
    tokens, logprobs = Distribution(top_k=3).draw(
        chances.log().expand(4000, -1), [], [each.luck(3) for each in requests]
    )
    expected = torch.tensor([0, 0.5, 0.3, 0, 0.15, 0]) / 0.95
    assert (tokens.bincount(minlength=6) / 4000).tolist() == pytest.approx(expected.tolist(), abs=0.025)
    assert set(tokens.tolist()) == {1, 2, 4}
    assert logprobs.exp().tolist() == pytest.approx(expected[tokens].tolist())


def count_tokens(model):
    """Returns a list that gets the number of tokens in each forward pass."""
    tokens = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))
    return tokens


@pytest.mark.parametrize(("kind", "repeated"), [("llama", 1), ("qwen3_5_text", 8)])
def test_a_group_runs_its_prompt_once_and_each_later_token_once(kind, repeated, monkeypatch):
    """The last rollout comes when the others have moved on. A recurrent state is shared from a few tokens earlier."""
    monkeypatch.setattr(ours, "_DRAFT_TOKENS", 0)
    sampler, prompt = TransformersSampler(model := small(kind), Distribution()), list(range(1, 41))

    async def rollout(seed):
        handle = sampler.open()
        first = await sampler.sample(SampleRequest(handle, prompt, 5, lambda ids: False, seed, []))
        await sampler.sample(SampleRequest(handle, prompt + first.ids + [9] * 10, 5, lambda ids: False, seed, []))

    async def group():
        await together(map(rollout, range(7)))
        await rollout(7)

    tokens = count_tokens(model)
    with evaluation_mode(model):
        sampler.run(group())
    assert sum(tokens) == 40 - repeated + 8 * (repeated + 4 + 11 + 4)


def test_a_hybrid_does_not_read_its_history_again_when_each_turn_rewrites_the_last():
    """Qwen3.5's template drops the reasoning and the `<think>` that led to it, once a user speaks."""
    model = small("qwen3_5_text")
    sampler, tokens = TransformersSampler(model, Distribution()), count_tokens(model)

    async def conversation():
        handle, history = sampler.open(), [1, 2, 3, 4] * 100
        for turn in range(5):
            await sampler.sample(SampleRequest(handle, [*history, 5, 6], 3, lambda ids: False, turn, []))
            history += [7] * 10

    with evaluation_mode(model):
        sampler.run(conversation())
    assert sum(tokens) == 404 + 4 * (8 + 10 + 2)


def test_drafts_save_passes_and_change_no_token(monkeypatch):
    def play():
        model, tokenizer = wordle_player()
        with AgentEnv.local("wordle", reduced_tasks()) as env:
            trainer = make_trainer(env, None, model=model, tokenizer=tokenizer, rollouts=8, max_completion_length=128)
            passes = []
            model.lm_head.register_forward_pre_hook(lambda *_: passes.append(1))
            trainer.train()
        return [rollout.ids for rollout in trainer.run.rollouts], len(passes)

    ids, passes = play()
    monkeypatch.setattr(ours, "_DRAFT_TOKENS", 0)
    plain_ids, plain_passes = play()
    assert ids == plain_ids
    assert passes < plain_passes


def test_wrong_drafts_change_no_token(monkeypatch):
    model, distribution = small("gemma3_text"), Distribution(top_k=2, repetition_penalty=1.1)
    expected = [turn.ids for _, turn in converse(model, distribution, cached=False)[0]]
    rng = random.Random(0)
    monkeypatch.setattr(Drafter, "draft", lambda self, history, most: rng.choice(expected)[:most])
    assert [turn.ids for _, turn in converse(model, distribution)[0]] == expected


def test_a_draft_follows_boilerplate_and_stops_where_turns_differ():
    drafter = Drafter()
    for word in range(20, 28):
        turn = [1, 2, 3, 4, word, 5, 6, 7]
        for end in range(1, len(turn)):
            drafter.learn([9] * 6 + turn[:end], turn[end])
    assert drafter.draft([9] * 6 + [1], most=32) == [2, 3, 4]
    assert drafter.draft([9] * 6 + [1], most=2) == [2, 3]
    assert drafter.draft([1, 2, 3, 4, 30, 5], most=32) == [6, 7]
    assert drafter.draft([8], most=32) == []


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("llama4_text", {"attention_chunk_size": 99, "intermediate_size_mlp": 8}, "of the kind chunked_attention"),
        ("bloom", {}, "cache"),
    ],
)
def test_a_model_that_the_cache_cannot_serve_is_found_out(kind, options, reason):
    with evaluation_mode(model := small(kind, **options)):
        assert reason in why_no_cache(model)


def test_an_offset_of_all_logits_neither_refuses_the_cache_nor_hides_a_fault(monkeypatch):
    model, offsets = small("qwen3"), itertools.count(1000, 500)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + next(offsets))
    with evaluation_mode(model):
        assert why_no_cache(model) is None
        offsets = itertools.repeat(1000)
        monkeypatch.setattr(kv_cache, "attend", lambda query, *_: torch.zeros_like(query))
        assert "results differ" in why_no_cache(model)


def lockstep_notices(caplog, subclass=None, **options):
    with probe_env() as env:
        trainer = make_trainer(env, None, steps=2, max_completion_length=4, **options)
        if subclass:
            trainer.__class__ = type("Mine", (subclass, type(trainer)), {})
        trainer.train()
    return [record.getMessage() for record in caplog.records if "lockstep" in record.getMessage()]


def test_lora_and_gradient_checkpointing_need_no_lockstep(caplog):
    lora = {"peft_config": LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")}
    assert lockstep_notices(caplog, trainer_kwargs=lora, gradient_checkpointing=True, bf16=True, top_k=5) == []


def test_a_setting_that_no_sampler_covers_falls_back_and_says_so_once(caplog):
    (notice,) = lockstep_notices(caplog, generation_kwargs={"no_repeat_ngram_size": 2})
    assert "no_repeat_ngram_size" in notice


@pytest.mark.parametrize("how", ["subclass", "patch", "wrapped patch"])
def test_an_override_of_trls_generation_is_called_for_real_turns_only(how, caplog):
    original, seen = GRPOTrainer._generate_single_turn, []

    def spy(self, prompt_ids, *arguments, **options):
        seen.append(len(prompt_ids))
        return original(self, prompt_ids, *arguments, **options)

    if how == "subclass":
        notices = lockstep_notices(caplog, type("Spy", (), {"_generate_single_turn": spy}))
    else:
        with mock.patch.object(
            GRPOTrainer, "_generate_single_turn", spy if how == "patch" else functools.wraps(original)(spy)
        ):
            notices = lockstep_notices(caplog)
    assert (seen, len(notices)) == ([4, 4], 1)


def test_the_same_seed_trains_the_same_way():
    with probe_env() as env:
        first, second, other = (train(env, None, max_completion_length=8, steps=2, seed=seed) for seed in (1, 1, 2))
    ids = [[rollout.ids for rollout in run.rollouts] for run in (first, second, other)]
    assert ids[0] == ids[1] != ids[2]
    assert len({tuple(each) for each in ids[0]}) == 8


def test_trl_gets_no_logprobs_to_correct_its_loss_with_and_learns_with_no_cache_in_memory():
    cached_layers = []
    with probe_env() as env:
        trainer = make_trainer(env, None, max_completion_length=4, top_k=5)
        learn = trainer.compute_loss

        def spy(*arguments, **options):
            cached_layers.extend(len(each.layers) for each in gc.get_objects() if type(each) is KVCache)
            return learn(*arguments, **options)

        gc.collect()
        trainer.compute_loss = spy
        trainer.train()
    assert "sampling_per_token_logps" not in trainer.run.batches[0]
    assert set(cached_layers) == {0}


def test_a_blocking_tool_computes_as_it_would_outside_sampling():
    def multiply():
        return (torch.tensor([[123.0]]) @ torch.tensor([[457.0]])).item(), torch.is_grad_enabled()

    sampler = TransformersSampler(model := small("llama"), Distribution())
    with evaluation_mode(model), torch.autocast("cpu", torch.bfloat16):
        assert sampler.run(sampler.call(multiply)) == (56211, True)


def test_the_models_own_generation_config_holds_as_it_does_under_trl(caplog):
    model = tiny_model(tokenizer := tiny_tokenizer())
    model.generation_config.suppress_tokens = list(range(60, len(tokenizer)))
    with probe_env() as env:
        run = train(env, None, model=model, max_completion_length=8)
    assert max(token for rollout in run.rollouts for token in rollout.ids) < 60
    assert "lockstep" not in caplog.text
    model.generation_config.bad_words_ids = [[5]]
    (notice,) = lockstep_notices(caplog, model=model)
    assert "bad_words_ids" in notice


def test_an_unknown_sampler_is_refused():
    with AgentEnv.local("wordle") as env, pytest.raises(SetupError, match='"auto" or "trl"'):
        AgentGRPOTrainer(tiny_model(tiny_tokenizer()), environment_factory=env.factory, sampler="vllm")
