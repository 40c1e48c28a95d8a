"""Text to token ids and back, with either API of the `tokenizers` package."""

import json
from collections.abc import Sequence
from typing import Any

import tokenizers

from jax_infer.models.checkpoint import Checkpoint


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        spec = checkpoint.json("tokenizer.json", required=True)
        # Some files carry the padding and truncation that they were trained with.
        spec |= {"padding": None, "truncation": None}
        with checkpoint.reading("tokenizer.json"):
            try:
                loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
                self._compiled = hasattr(loaded, "compile")  # from version 1.0
                self._backend = loaded.compile() if self._compiled else loaded
            except Exception as error:  # versions before 1.0 raise nothing narrower
                raise ValueError(f"not a tokenizer: {error}") from None
        added = spec.get("added_tokens") or ()
        self.special_tokens: list[str] = [t["content"] for t in added if t.get("special")]

    def encode(self, text: str, *, add_special: bool = True, literal: bool = False) -> list[int]:
        """`add_special` adds BOS and the like. If `literal`, special tokens are read as text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"text must be valid Unicode: {error}") from None
        options = {"add_special_tokens": add_special}
        if self._compiled:
            options["encode_special_tokens"] = literal
        else:
            self._backend.encode_special_tokens = literal
        return self._backend.encode(text, **options).ids

    def continuation(self, prompt: Sequence[int], output: Sequence[int]) -> str:
        """The output's text. Decoded without its prompt, it could lose a leading space."""
        before, whole = self._decode(prompt), self._decode([*prompt, *output])
        return whole[len(before) :] if whole.startswith(before) else self._decode(output)

    def _decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=True)
