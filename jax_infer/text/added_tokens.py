"""A tokenizer's added tokens, which three of a checkpoint's files can have a say in."""

from typing import Any, TypeAlias

from jax_infer.checkpoint.files import Checkpoint
from jax_infer.ops.checks import refuse

Token: TypeAlias = dict[str, Any]  # as tokenizer.json has it

_CONFIG = "tokenizer_config.json"
_MATCHING = "single_word", "lstrip", "rstrip", "normalized"


def named_tokens(checkpoint: Checkpoint) -> dict[str, Any]:
    """The spellings of `bos_token`, `eos_token` and the like."""
    return {
        name: _content(token)
        for name, token in _special_token_settings(checkpoint).items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def added_tokens(checkpoint: Checkpoint, spec: dict[str, Any]) -> list[Token]:
    """Those of `spec`, the content of tokenizer.json, and then those that only the others have.

    A token is special if any file says so, or names it as the BOS or the EOS. The padding token
    does not count, since checkpoints often pad with an ordinary one such as "!". On how a token
    matches, such as whether it takes the spaces beside it, tokenizer_config.json has the last word.
    """
    with checkpoint.reading("tokenizer.json"):
        own = _checked("added_tokens", spec.get("added_tokens") or [])
    tokens = {token["content"]: token for token in own}
    taken = [token.get("id") for token in own]
    for token in _in_config(checkpoint):
        if known := tokens.get(token["content"]):
            known |= {flag: token[flag] for flag in _MATCHING}
            known["special"] = known.get("special") or token["special"]
        elif token["id"] not in taken:
            tokens[token["content"]] = token

    named, model = named_tokens(checkpoint), spec.get("model")
    ends = [named.get("bos_token"), named.get("eos_token")]
    vocab = model.get("vocab") if isinstance(model, dict) else None
    for text in filter(lambda text: isinstance(text, str), ends + _extra_special(checkpoint)):
        if text in tokens:
            tokens[text]["special"] = tokens[text].get("special") or text in ends
        elif isinstance(vocab, dict) and text in vocab and vocab[text] not in taken:
            tokens[text] = _completed({"id": vocab[text], "content": text, "special": True})
    return list(tokens.values())


def _special_token_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """As in transformers, the older file counts for more until the newer lists the tokens."""
    older, newer = checkpoint.json("special_tokens_map.json"), checkpoint.json(_CONFIG)
    return older | newer if "added_tokens_decoder" in newer else newer | older


def _extra_special(checkpoint: Checkpoint) -> list[Any]:
    settings = _special_token_settings(checkpoint)
    listed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return [_content(token) for token in listed] if isinstance(listed, list) else []


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _completed(token: Token) -> Token:
    """With the flags that `tokenizers.AddedToken` gives by default."""
    flags = dict.fromkeys((*_MATCHING, "special"), False)
    return flags | {"normalized": not token.get("special")} | token


def _in_config(checkpoint: Checkpoint) -> list[Token]:
    listed = checkpoint.json(_CONFIG).get("added_tokens_decoder") or {}
    with checkpoint.reading(_CONFIG):
        if not isinstance(listed, dict) or not all(map(str.isdecimal, listed)):
            raise refuse("added_tokens_decoder", "a mapping from ids to tokens", listed)
        _checked("added_tokens_decoder", [*listed.values()])
    return [_completed(listed[key] | {"id": int(key)}) for key in sorted(listed, key=int)]


def _checked(name: str, listed: Any) -> list[Token]:
    if not isinstance(listed, list):
        raise refuse(name, "a list of tokens", listed)
    for token in listed:
        if not isinstance(token, dict) or not isinstance(token.get("content"), str):
            raise refuse(f"each of {name}", "a token with its 'content'", token)
    return listed
