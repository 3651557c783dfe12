"""How single tokens are written in log-probabilities, where one may be only a part of a character."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# A byte-level vocabulary writes a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + place): byte for place, byte in enumerate(_HIDDEN)}


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Some tokenizers drop the space before a first word, so each token is decoded after this one.
        self._lead = tokenizer.encode("a", add_special_tokens=False).ids
        self._lead_length = len(self.decode(self._lead))
        self._known: dict[int, bytes] = {}

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)

    def bytes_of(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._find_bytes(token)
        return self._known[token]

    def name(self, token: int) -> str:
        r"""The token's text. One that has a part of a character is written as OpenAI does: `bytes:\xe2\x80`."""
        try:
            return self.bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token))

    def offsets_in(self, text: str, ids: list[int]) -> list[int]:
        """Where each of a text's tokens begins in it. The tokenizer may have put a space before the first."""
        is_spaced = bool(ids) and self.bytes_of(ids[0]).startswith(b" ") and not text.startswith(" ")
        return [max(0, offset) for offset in Offsets(self, -is_spaced).of(ids)]

    def _find_bytes(self, token: int) -> bytes:
        text = self.decode([*self._lead, token])[self._lead_length :]
        if "\ufffd" in text:
            entry = self._tokenizer.id_to_token(token)
            if single := re.fullmatch("<0x([0-9A-F]{2})>", entry):  # SentencePiece's fallback
                return bytes.fromhex(single[1])
            if set(entry) <= _BYTE_OF.keys():
                return bytes(_BYTE_OF[character] for character in entry)
        return text.encode()


class Offsets:
    """Counts the characters before each token of a text, as the tokens arrive."""

    def __init__(self, spelling: Spelling, start: int = 0) -> None:
        self._spelling, self._position = spelling, start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, tokens: Iterable[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._position)
            self._position += len(self._decoder.decode(self._spelling.bytes_of(token)))
        return offsets
