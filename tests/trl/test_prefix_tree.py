"""The tree of prefixes, and each way that its attention and its recurrent layers can run."""

import itertools
import math
from unittest import mock

import pytest
import torch
from torch.nn.attention import varlen as torchs_varlen
from transformers import AttentionInterface

from agentenv_trl.modeling import attention, varlen
from agentenv_trl.modeling.mixing import TokenMixers
from agentenv_trl.trl.learning.prefix_tree import PrefixTree
from tests.support.models import tiny


def random_rows(generator, rows=6, width=24):
    """Rows that share prefixes of all lengths, among them equal rows and rows that end inside others."""
    ids = torch.randint(1, 50, (rows, width), generator=generator)
    for row in range(1, rows):
        source, shared = (int(torch.randint(most, (), generator=generator)) for most in (row, width + 1))
        ids[row, :shared] = ids[source, :shared]
    return ids, torch.arange(width) < torch.randint(1, width + 1, (rows, 1), generator=generator)


def errors(model, ids, included, implementation="eager", spare_tokens=0):
    """How far the tree's logits and gradient are from those of the plain rows."""

    def figures(logits):
        gradients = torch.autograd.grad(logits.sin().sum(), list(model.parameters()))
        return logits.detach().float(), torch.cat([each.flatten() for each in gradients]).float()

    expected = figures(model(input_ids=ids, use_cache=False).logits[included])
    tree = PrefixTree(ids, included, implementation, spare_tokens)
    with TokenMixers(model).taken_over(tree):
        logits = model(input_ids=tree.input_ids, position_ids=tree.position_ids, use_cache=False, mixing=tree).logits
    found = figures(logits[0, tree.occurrences])
    return max(float((ours - plain).norm() / plain.norm()) for ours, plain in zip(found, expected, strict=True))


def test_a_tree_has_one_node_for_each_distinct_prefix():
    generator = torch.Generator().manual_seed(0)
    for _ in range(50):
        ids, included = torch.randint(2, (6, 7), generator=generator), torch.rand(6, 7, generator=generator) < 0.7
        tree, prefixes = PrefixTree(ids, included, "eager", 0), {}
        for row, marked, nodes in zip(ids, included, tree.nodes, strict=True):
            assert tree.input_ids[0, nodes[marked]].tolist() == row[marked].tolist()
            assert tree.position_ids[0, nodes[marked]].tolist() == list(range(marked.sum()))
            for end, node in enumerate(nodes[marked].tolist(), 1):
                assert prefixes.setdefault(tuple(row[marked][:end].tolist()), node) == node
        assert len(prefixes) == tree.input_ids.numel()


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "gpt_oss", "lfm2", "qwen3_5_text", "granitemoehybrid"])
def test_any_tree_gives_the_logits_and_the_gradient_of_its_rows(kind, monkeypatch):
    monkeypatch.setattr(varlen, "_BLOCK_QUERIES", 4)
    monkeypatch.setattr(attention, "_MOST_SCORES", 100)
    model, generator = tiny(kind, 50, window=7), torch.Generator().manual_seed(0)
    for spare_tokens in (0, 0, 0, 5, 20, math.inf):
        assert errors(model, *random_rows(generator), spare_tokens=spare_tokens) < 1e-4


def test_a_branch_needs_no_mask_where_a_kernel_takes_later_queries(monkeypatch):
    monkeypatch.setattr(varlen, "_has_kernel_for_later_queries", lambda query: True)
    monkeypatch.setattr(varlen, "causal_mask", None)
    assert errors(tiny("llama", 50), *random_rows(torch.manual_seed(0))) < 1e-4


@pytest.mark.parametrize(("spare_tokens", "shapes"), [(0, [(1, 100), (4, 10), (1, 50)]), (math.inf, [(4, 160)])])
def test_a_recurrent_layer_runs_a_shared_prefix_once_and_pads_no_row_to_the_longest(spare_tokens, shapes):
    model, seen = tiny("qwen3_5_text", 50), []
    ids = torch.cat([torch.ones(4, 100), torch.arange(2, 6)[:, None].expand(4, 60)], dim=1).long()
    tree = PrefixTree(ids, torch.arange(160) < torch.tensor([[160], [110], [110], [110]]), "sdpa", spare_tokens)
    model.model.layers[0].linear_attn.in_proj_qkv.register_forward_pre_hook(lambda _, x: seen.append(x[0].shape[:2]))
    with TokenMixers(model).taken_over(tree):
        model(input_ids=tree.input_ids, position_ids=tree.position_ids, use_cache=False, mixing=tree)
    assert seen == shapes


@pytest.mark.parametrize("kind", ["mistral", "llama"])
def test_what_is_kept_for_the_backward_pass_grows_with_the_length_and_not_with_its_square(kind):
    def kept(length):
        ids, storages = torch.randint(1, 50, (2, length), generator=torch.manual_seed(0)), {}
        ids[1, :9] = ids[0, :9]
        tree = PrefixTree(ids, torch.ones_like(ids, dtype=torch.bool), "sdpa", 0)

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with TokenMixers(model).taken_over(tree), torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
            model(input_ids=tree.input_ids, position_ids=tree.position_ids, use_cache=False, mixing=tree)
        return sum(storage.nbytes() for storage in storages.values())

    model = tiny(kind, 50, window=8)
    assert kept(4096) < 4.2 * kept(1024)


def flash_attention(query, key, value, query_bounds, key_bounds, scale, left):
    """What FlashAttention documents for varying lengths: the diagonal ends in each sequence's bottom right corner."""
    outputs = []
    for queries, keys in zip(*(itertools.pairwise(each.tolist()) for each in (query_bounds, key_bounds)), strict=True):
        distance = torch.arange(queries[0] - queries[1], 0)[:, None] - torch.arange(keys[0] - keys[1], 0)
        mask = (distance >= 0) & (distance <= (left if left >= 0 else math.inf))
        states = query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]
        states = (each.transpose(0, 1) for each in states)
        output = torch.nn.functional.scaled_dot_product_attention(*states, mask, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def test_the_arguments_that_reach_torchs_kernel_describe_the_tree(monkeypatch):
    """A CPU has no such kernel. Everything down to it is PyTorch's own."""
    calls = []

    def kernel(query, key, value, query_bounds, key_bounds, most_queries, most_keys, causal, scale, window, *_):
        calls.append((window[1], most_queries == query_bounds.diff().max(), most_keys == key_bounds.diff().max()))
        return flash_attention(query, key, value, query_bounds, key_bounds, scale, window[0]), None, None

    monkeypatch.setattr(varlen, "_fits_torchs_flash_attention", lambda *_: True)
    monkeypatch.setattr(torchs_varlen.torch.ops.torch_attn, "_varlen_attn", kernel)
    assert errors(tiny("qwen3", 50, window=7), *random_rows(torch.manual_seed(0)), "sdpa") < 1e-4
    assert calls == [(0, True, True)] * 2


def test_a_model_with_flash_attention_keeps_it(monkeypatch):
    """A CPU has no such kernel. Everything down to it is transformers' own."""
    from transformers import modeling_flash_attention_utils as utils

    windows = []

    def kernel(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, softmax_scale, window_size=None
    ):
        windows.append((causal, window_size and window_size[0]))
        return flash_attention(
            q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, window_size[0] if window_size else -1
        )

    def load(name):
        assert name == "flash_attention_2" in AttentionInterface()
        return (None, kernel, None, None, None), (utils._lazy_define_process_function(kernel), None)

    monkeypatch.setattr(utils, "lazy_import_flash_attention", load)
    assert errors(tiny("qwen3", 50, window=7), *random_rows(torch.manual_seed(0)), "flash_attention_2") < 1e-4
    assert windows == [(True, 6), (True, None)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ("qwen3", "gemma2", "gpt_oss", "lfm2", "qwen3_5_text")),
        ("llama", {"head_dim": 256}),
        ("gemma4_text", {"global_head_dim": 512, "initializer_range": 0.02}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_on_a_gpu(kind, options, dtype):
    model, rows = tiny(kind, 50, window=70, **options).to("cuda", dtype), random_rows(torch.manual_seed(0), width=2500)
    with mock.patch.object(torchs_varlen, "varlen_attn", wraps=torchs_varlen.varlen_attn) as kernel:
        error = errors(model, *(each.cuda() for each in rows), model.config._attn_implementation)
    assert error < (1e-2 if dtype == torch.float32 else 0.2)
    if kind == "qwen3" and dtype != torch.float32 and torch.cuda.get_device_capability() >= (8, 0):
        assert kernel.call_count == 2
