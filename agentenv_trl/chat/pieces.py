"""Encodes and decodes one rollout's text in pieces, and remembers them, so that the tokenizer sees only what is new.

A text is cut only where that cannot change the result.
"""

import re
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any

PIECE_TOKENS = 128
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class Cuts:
    """Where one tokenizer's text and tokens may be cut. All rollouts share this."""

    def __init__(self, tokenizer: Any, end_ids: Collection[int]) -> None:
        self.encode: Callable[[str], list[int]] = partial(tokenizer.encode, add_special_tokens=False)
        self.decode: Callable[[Sequence[int]], str] = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self.overlap = cache(self._overlap)
        self._tokenizer = tokenizer
        # A tokenizer itself first cuts a text at its added tokens. These are the ones that it always finds.
        # gpt-oss closes a past turn with another token than it sampled, so those of the template count too.
        added, template = tokenizer.added_tokens_decoder, str(tokenizer.chat_template)
        self.ends = {
            end.content: number
            for number, end in added.items()
            if (number in end_ids or (end.special and end.content in template)) and not end.single_word
            if sum(end.content in other.content for other in added.values()) == 1
        }
        self.end_pattern = re.compile("|".join(map(re.escape, self.ends)) or "(?!)")

    def _overlap(self, token: int) -> int:
        """The length of this token's text at the start of a piece, or 0 if no piece may end with it.

        Bytes are decoded together with their neighbours, and some decoders strip white space from a text's end.
        """
        text, name = self.decode([token]), self._tokenizer.convert_ids_to_tokens(token)
        return len(text) if text[-1:].strip() and "\ufffd" not in text and not _BYTE_TOKEN.fullmatch(name) else 0


class Pieces:
    """Each piece begins with the last token of the piece before, so the tokenizer never takes it for a text's start."""

    def __init__(self, cuts: Cuts) -> None:
        self._cuts = cuts
        self._encoded: dict[str, list[int]] = {}
        self._decoded: dict[tuple[int, ...], str] = {}

    def encode(self, text: str) -> list[int]:
        cuts, ids, start = self._cuts, list[int](), 0
        for end in [*cuts.end_pattern.finditer(text), None]:
            if (new := self._encoded.get(piece := text[start : end.end() if end else None])) is None:
                new = cuts.encode(piece)
            if end:  # The last piece is still growing, and may be the whole text.
                self._encoded[piece] = new
            if (ids and new[:1] != ids[-1:]) or (end and new[-1:] != [cuts.ends[end[0]]]):
                return list(cuts.encode(text))  # This tokenizer reads an end token by what stands round it.
            ids[-1:] = new
            start = end.start() if end else start
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        cuts, parts, start, overlap = self._cuts, list[str](), 0, 0
        while True:
            end = next((at for at in range(start + PIECE_TOKENS, len(ids)) if cuts.overlap(ids[at])), None)
            if end is None:
                return "".join(parts) + cuts.decode(ids[start:])[overlap:]
            if (text := self._decoded.get(piece := tuple(ids[start : end + 1]))) is None:
                text = self._decoded[piece] = cuts.decode(list(piece))
            parts.append(text[overlap:])
            start, overlap = end, cuts.overlap(ids[end])
