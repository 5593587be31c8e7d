"""Text that is encoded or decoded in pieces comes out as it does in one go, with every kind of tokenizer."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from agentenv_trl.chat import pieces
from agentenv_trl.chat.pieces import Cuts, Pieces
from tests.support.training import END, tiny_tokenizer

WORDS = [
    END,
    END,
    END + "!",
    "<|im_",
    "a",
    "b",
    " ab",
    " ",
    "  ",
    "\n",
    "\u00e9",
    "e\u0301",
    "\U0001f600",
    "\ufffd",
    ".",
]


def sentencepiece(is_legacy=False, others=(), **end):
    """As Llama 2's and Gemma's: it marks spaces, adds one at the start, and spells rare characters in bytes."""
    names = ["\u2581", "a", "b", ".", "\u2581a", "\u2581ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("\u2581", "a"), ("\u2581a", "b")]
    raw = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, merges, byte_fallback=True))
    if is_legacy:
        raw.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    else:
        raw.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    raw.decoder = decoders.Sequence(steps)
    raw.add_tokens([AddedToken(END, **{"normalized": False} | end), *others])
    return PreTrainedTokenizerFast(tokenizer_object=raw)


TOKENIZERS = {
    "bytes": tiny_tokenizer,
    "sentencepiece": sentencepiece,
    "legacy": lambda: sentencepiece(is_legacy=True),
    "normalized": lambda: sentencepiece(is_legacy=True, normalized=True),
    "stripping": lambda: sentencepiece(lstrip=True, rstrip=True),
    "single_word": lambda: sentencepiece(single_word=True),
    "longer_token": lambda: sentencepiece(others=[AddedToken(END + "!", normalized=False)]),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_pieces_change_nothing(kind, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_TOKENS", 2)
    tokenizer, rng = TOKENIZERS[kind](), random.Random(0)
    remembering = Pieces(Cuts(tokenizer, tokenizer.convert_tokens_to_ids([END])))
    for _ in range(500):
        text = "".join(rng.choices(WORDS, k=rng.randrange(16)))
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert remembering.encode(text) == ids, text
        # A model may sample half a character, or a token that only pads its vocabulary.
        for _ in range(3):
            ids.insert(rng.randrange(len(ids) + 1), rng.randrange(len(tokenizer) + 20))
            assert remembering.decode(ids) == tokenizer.decode(ids, clean_up_tokenization_spaces=False), ids


def test_a_history_is_cut_even_where_past_turns_close_with_another_token_than_was_sampled():
    """gpt-oss samples `<|return|>`, and its template then writes `<|end|>`."""
    cuts, seen = Cuts(tokenizer := tiny_tokenizer(), [tokenizer.pad_token_id]), []
    encode, cuts.encode = cuts.encode, lambda text: seen.append(text) or encode(text)
    remembering, text = Pieces(cuts), ""
    for turn in range(20):
        text += f"<|im_start|>user\nTurn {turn}.{END}\n"
        assert remembering.encode(text) == encode(text)
    assert sum(map(len, seen)) < 3 * len(text)
