"""A tokenizer's added tokens, which three of a checkpoint's files can have a say in."""

from typing import Any, TypeAlias

from jax_infer.models.checkpoint import Checkpoint
from jax_infer.ops.checks import refuse

Token: TypeAlias = dict[str, Any]  # as tokenizer.json has it

_CONFIG = "tokenizer_config.json"
_PLAIN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


def named_tokens(checkpoint: Checkpoint) -> dict[str, Any]:
    """The spellings of `bos_token`, `eos_token` and the like."""
    config = checkpoint.json("special_tokens_map.json") | checkpoint.json(_CONFIG)
    return {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def added_tokens(checkpoint: Checkpoint, spec: dict[str, Any]) -> list[Token]:
    """Those of `spec`, the content of tokenizer.json, and then those that only the others have.

    A token is special if any file says so, or names it as the BOS or the EOS. The padding token
    does not count, since checkpoints often pad with an ordinary one such as "!".
    """
    with checkpoint.reading("tokenizer.json"):
        own = _checked("added_tokens", spec.get("added_tokens") or [])
    tokens = {token["content"]: token for token in own}
    taken = [token.get("id") for token in own]
    for token in _in_config(checkpoint) + _ends(checkpoint, spec):
        if token["content"] in tokens and token["special"]:
            tokens[token["content"]]["special"] = True
        elif token["id"] is not None and token["id"] not in taken:
            tokens.setdefault(token["content"], token)
    return list(tokens.values())


def _in_config(checkpoint: Checkpoint) -> list[Token]:
    listed = checkpoint.json(_CONFIG).get("added_tokens_decoder") or {}
    with checkpoint.reading(_CONFIG):
        if not isinstance(listed, dict) or not all(map(str.isdecimal, listed)):
            raise refuse("added_tokens_decoder", "a mapping from ids to tokens", listed)
        _checked("added_tokens_decoder", [*listed.values()])
    return [_PLAIN | listed[key] | {"id": int(key)} for key in sorted(listed, key=int)]


def _ends(checkpoint: Checkpoint, spec: dict[str, Any]) -> list[Token]:
    """The BOS and the EOS, with their ids if the vocabulary has them."""
    named, model = named_tokens(checkpoint), spec.get("model")
    vocab = model.get("vocab") if isinstance(model, dict) else None
    ids = vocab if isinstance(vocab, dict) else {}
    return [
        _PLAIN | {"id": ids.get(text), "content": text, "special": True}
        for text in map(named.get, ("bos_token", "eos_token"))
        if isinstance(text, str)
    ]


def _checked(name: str, listed: Any) -> list[Token]:
    if not isinstance(listed, list):
        raise refuse(name, "a list of tokens", listed)
    for token in listed:
        if not isinstance(token, dict) or not isinstance(token.get("content"), str):
            raise refuse(f"each of {name}", "a token with its 'content'", token)
    return listed
