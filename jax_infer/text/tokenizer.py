"""Text to token ids and back, with either API of the `tokenizers` package."""

import copy
import functools
import json
import re
import uuid
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Self

import tokenizers

from jax_infer.checkpoint.files import TOKENIZER_FILES, Checkpoint
from jax_infer.ops.checks import INT32_MAX, unicode
from jax_infer.text.added_tokens import added_tokens, named_tokens

REPLACEMENT = "\ufffd"  # what bytes decode to if they are not a whole character

# gpt-oss and Gemma 4 end a turn with these to wait for a tool. Not every checkpoint lists them.
_ENDS_OF_CALLS = "<|call|>", "<|tool_response>"

_BYTE_FALLBACK = re.compile("<0x([0-9A-F]{2})>")
# A byte-level vocabulary spells a printable byte as itself, and the nth of the others as 256 + n.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_LEVEL = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}

# A text is measured before it is encoded if it has this many characters for each token allowed.
_CHARACTERS_PER_TOKEN = 8
_PIECE_CHARACTERS, _TOKENS_ADDED_BY_A_CUT = 2**15, 64


class Tokenizer:
    """`max_tokens` is the model's limit. A text far past it is refused before it is encoded."""

    def __init__(self, checkpoint: Checkpoint, max_tokens: int = INT32_MAX) -> None:
        self.checkpoint, self._max_tokens = checkpoint, max_tokens
        checkpoint.keep(*TOKENIZER_FILES)
        spec = self._spec()
        self._backend = self._build(spec)
        self.added_tokens: list[str] = [token["content"] for token in spec["added_tokens"]]
        special = [token["content"] for token in spec["added_tokens"] if token.get("special")]
        self.special_tokens: dict[int, str] = {self._backend.token_to_id(s): s for s in special}
        self.has_byte_fallback = '"ByteFallback"' in json.dumps(spec.get("decoder"))
        self._any_special = any_of(special)
        self._token_texts: dict[int, str] = {}
        self._raw_bytes: dict[int, bytes | None] = {}
        self._special_starts = tuple({s[:n] for s in special for n in range(2, len(s))})
        self._special_ends = tuple({s[-n:] for s in special for n in range(2, len(s))})

    def without_limit(self) -> Self:
        unlimited = copy.copy(self)
        unlimited._max_tokens = INT32_MAX
        return unlimited

    @functools.cached_property
    def size(self) -> int:
        return len(self._backend.get_vocab())

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def token(self, token_id: int) -> str | None:
        """As the vocabulary spells it."""
        return self._backend.id_to_token(token_id)

    def decode(self, ids: Sequence[int], *, skip_special: bool = True) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=skip_special)

    def token_text(self, token: int) -> str:
        """What a token adds in the middle of a text."""
        if token not in self._token_texts:
            self._token_texts[token] = self.continuation(self._letter, [token], skip_special=False)
        return self._token_texts[token]

    def token_bytes(self, token: int) -> bytes:
        """As `token_text`, in UTF-8. They may be part of a character."""
        partial = self.raw_bytes(token)
        return self.token_text(token).encode() if partial is None else partial

    def encode(self, text: str, *, add_special: bool = True) -> list[int]:
        """`add_special` adds BOS and the like, but no second BOS to a text that starts with one."""
        self.check_length(text := unicode("text", text))
        ids = self._backend.encode(text, add_special_tokens=add_special).ids
        return ids[1:] if add_special and self._bos and ids[:2] == self._bos * 2 else ids

    def check_length(self, text: str) -> None:
        """Encoding 50 MB takes gigabytes, so count a piece at a time and stop past the limit."""
        if len(text) <= max(_CHARACTERS_PER_TOKEN * self._max_tokens, _PIECE_CHARACTERS):
            return
        tokens = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = self.encode(text[start : start + _PIECE_CHARACTERS], add_special=False)
            if (tokens := tokens + len(piece) - _TOKENS_ADDED_BY_A_CUT) > self._max_tokens:
                raise ValueError(
                    f"the text is too long: its {len(text)} characters hold more than "
                    f"max_model_len={self._max_tokens} tokens"
                )

    def spellings(self, word: str) -> list[list[int]]:
        """A word's tokens with a space before it, and without."""
        bare = word.strip(" ")
        forms = (bare, f" {bare}") if bare.strip() else (word,)
        encode = functools.partial(self.encode, add_special=False)
        # Some tokenizers put a space before every text, but not after a line's end.
        line_end, spellings = encode("\n"), []
        for form in forms:
            ids = encode(f"\n{form}")
            within = ids[: len(line_end)] == line_end
            spellings.append(ids[len(line_end) :] if within else encode(form))
        return [ids for ids in spellings if ids]

    def continuation(
        self, prompt: Sequence[int], output: Sequence[int], *, skip_special: bool = True
    ) -> str:
        """The output's text. Decoded without its prompt, it could lose a leading space."""
        decode = functools.partial(self.decode, skip_special=skip_special)
        last_text = next((i for i in reversed(range(len(prompt))) if self.is_text(prompt[i])), 0)
        before, whole = decode(end := prompt[last_text:]), decode([*end, *output])
        return whole[len(before) :] if whole.startswith(before) else decode(output)

    def is_text(self, token: int) -> bool:
        """Whether it is whole characters, and not special."""
        return self.raw_bytes(token) is None and token not in self.special_tokens

    def raw_bytes(self, token: int) -> bytes | None:
        """The bytes of a token that may be part of a character, and None for a token of text."""
        if token not in self._raw_bytes:
            self._raw_bytes[token] = self._find_raw_bytes(token)
        return self._raw_bytes[token]

    def _find_raw_bytes(self, token: int) -> bytes | None:
        if (piece := self._backend.id_to_token(token)) is None:
            return b""  # a model may have more rows than its tokenizer has tokens
        text = self.decode([token])
        if (byte := _BYTE_FALLBACK.fullmatch(piece)) and text != piece:
            return bytes.fromhex(byte[1])
        if REPLACEMENT in text and all(character in _BYTE_LEVEL for character in piece):
            return bytes(_BYTE_LEVEL[character] for character in piece)
        return None

    def spells_special(self, text: str) -> bool:
        """Whether the text has a special token in it, or runs into or out of one."""
        overlaps = text.endswith(self._special_starts) or text.startswith(self._special_ends)
        return overlaps or self._any_special.search(text) is not None

    def eos_token_ids(self) -> tuple[int, ...]:
        ends = named_tokens(self.checkpoint).get("eos_token"), *_ENDS_OF_CALLS
        return tuple(token for token, text in self.special_tokens.items() if text in ends)

    @functools.cached_property
    def _letter(self) -> list[int]:
        return self.encode("a", add_special=False)

    @functools.cached_property
    def _bos(self) -> list[int]:
        """The token that goes before every text, if there is one."""
        first = self._backend.encode("a", add_special_tokens=True).ids[:1]
        return [token for token in first if token in self.special_tokens]

    def _spec(self) -> dict[str, Any]:
        spec = self.checkpoint.json("tokenizer.json", required=True)
        added = added_tokens(self.checkpoint, spec)
        # Some files carry the padding and truncation that they were trained with.
        return spec | {"padding": None, "truncation": None, "added_tokens": added}

    def _build(self, spec: dict[str, Any]) -> Any:
        with self.checkpoint.reading("tokenizer.json"):
            try:
                loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
                return loaded.compile() if hasattr(loaded, "compile") else loaded  # from 1.0
            except Exception as error:  # versions before 1.0 raise nothing narrower
                raise ValueError(f"not a tokenizer: {error}") from None


class AliasingEncoder:
    """Reads added tokens only by aliases that cannot be guessed, and their spellings as text."""

    def __init__(self, tokenizer: Tokenizer, tokens: Collection[str]) -> None:
        spec, unguessable = tokenizer._spec(), uuid.uuid4().hex
        self._aliases = {text: f"<{unguessable}:{i}>" for i, text in enumerate(tokens)}
        self._pattern, first = any_of(tokens), max(tokenizer._backend.get_vocab().values()) + 1
        aliased = [token for token in spec["added_tokens"] if token["content"] in tokens]
        for i, token in enumerate(aliased):
            alias = {"id": first + i, "content": self._aliases[token["content"]], "special": False}
            spec["added_tokens"].append(token | alias)
            token["special"] = True  # `encode` has the backend read special tokens as text
        self._backend = tokenizer._build(spec)
        self._real_ids = {
            self._backend.token_to_id(alias): tokenizer._backend.token_to_id(text)
            for text, alias in self._aliases.items()
        }

    def with_aliases(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._aliases[match[0]], text)

    def encode(self, text: str) -> list[int]:
        options = {"add_special_tokens": False}
        if hasattr(self._backend, "encode_special_tokens"):  # before version 1.0
            self._backend.encode_special_tokens = True
        else:
            options["encode_special_tokens"] = True
        ids = self._backend.encode(unicode("text", text), **options).ids
        return [self._real_ids.get(i, i) for i in ids]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts that starts at a place."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
