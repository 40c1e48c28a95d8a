"""Text to token ids and back, with either API of the `tokenizers` package."""

import functools
import json
import uuid
from collections.abc import Sequence
from typing import Any

import tokenizers

from jax_infer.engine.added_tokens import added_tokens, named_tokens
from jax_infer.models.checkpoint import Checkpoint
from jax_infer.ops.checks import unicode


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        spec = self._spec()
        self._backend = self._build(spec)
        special = [token["content"] for token in spec["added_tokens"] if token.get("special")]
        unguessable = uuid.uuid4().hex
        self.aliases: dict[str, str] = {s: f"<{unguessable}:{i}>" for i, s in enumerate(special)}
        self.special_ids: dict[str, int] = {s: self._backend.token_to_id(s) for s in special}
        self.is_special = frozenset(self.special_ids.values()).__contains__

    def encode(self, text: str, *, add_special: bool = True) -> list[int]:
        """`add_special` adds BOS and the like."""
        return self._backend.encode(unicode("text", text), add_special_tokens=add_special).ids

    def encode_aliased(self, text: str) -> list[int]:
        """Read each of `aliases` as its special token, and the token's own spelling as text."""
        backend, real_ids = self._aliased
        options = {"add_special_tokens": False}
        if hasattr(backend, "encode_special_tokens"):  # before version 1.0
            backend.encode_special_tokens = True
        else:
            options["encode_special_tokens"] = True
        return [real_ids.get(i, i) for i in backend.encode(unicode("text", text), **options).ids]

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

    def continuation(self, prompt: Sequence[int], output: Sequence[int]) -> str:
        """The output's text. Decoded without its prompt, it could lose a leading space."""
        before, whole = self._decode(prompt), self._decode([*prompt, *output])
        return whole[len(before) :] if whole.startswith(before) else self._decode(output)

    def eos_token_ids(self) -> tuple[int, ...]:
        token = named_tokens(self.checkpoint).get("eos_token")
        return (self.special_ids[token],) if token in self.special_ids else ()

    def _decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=True)

    @functools.cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer with each alias as an ordinary added token, and the ids they stand for."""
        spec, first = self._spec(), max(self._backend.get_vocab().values()) + 1
        special = [token for token in spec["added_tokens"] if token.get("special")]
        spec["added_tokens"] += [
            token | {"id": first + i, "content": self.aliases[token["content"]], "special": False}
            for i, token in enumerate(special)
        ]
        backend = self._build(spec)
        return backend, {
            backend.token_to_id(alias): self.special_ids[token]
            for token, alias in self.aliases.items()
        }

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
