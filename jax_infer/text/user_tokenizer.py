"""What `LLM.get_tokenizer` returns."""

from collections.abc import Sequence
from typing import Any

from jax_infer.checkpoint.files import Checkpoint
from jax_infer.ops.checks import INT32_MAX, refuse, token_ids
from jax_infer.text.added_tokens import named_tokens
from jax_infer.text.chat import ChatEncoder
from jax_infer.text.messages import Conversation, are_several
from jax_infer.text.tokenizer import Tokenizer


class Encoded(dict[str, Any]):
    """Ids as transformers gives them: under the key "input_ids", and as that attribute."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]


class UserTokenizer:
    """The engine's tokenizer, with the usual methods of one from transformers. Ids are lists.

    Attributes:
        bos_token, eos_token, pad_token: Their texts, or None. Each has an `_id` too.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer.without_limit()  # a caller may want to measure or cut a text
        self._chats = ChatEncoder(self._tokenizer)
        named = named_tokens(tokenizer.checkpoint)
        texts = [named.get(f"{kind}_token") for kind in ("bos", "eos", "pad")]
        self.bos_token, self.eos_token, self.pad_token = texts
        ids = (tokenizer.token_id(text) if text else None for text in texts)
        self.bos_token_id, self.eos_token_id, self.pad_token_id = ids

    def __len__(self) -> int:
        """The number of tokens, with the added ones."""
        return self._tokenizer.size

    def __reduce__(self) -> tuple[Any, ...]:
        return _reload, (self._tokenizer.checkpoint,)

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> Encoded:
        """`{"input_ids": ...}`, for a text or for each of several."""
        if isinstance(text, str):
            return Encoded(input_ids=self.encode(text, add_special_tokens))
        return Encoded(input_ids=[self.encode(one, add_special_tokens) for one in text])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """As `LLM.generate` reads a text: one that spells a special token gives that token."""
        if not isinstance(text, str):
            raise refuse("text", "a text", text)
        return self._tokenizer.encode(text, add_special=add_special_tokens)

    def decode(self, ids: int | Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._tokenizer.decode(_checked(ids), skip_special=skip_special_tokens)

    def batch_decode(
        self, sequences: Sequence[Sequence[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        """None for what is not a token."""
        find = self._tokenizer.token_id
        return find(tokens) if isinstance(tokens, str) else list(map(find, tokens))

    def convert_ids_to_tokens(self, ids: int | Sequence[int]) -> Any:
        tokens = list(map(self._tokenizer.token, _checked(ids)))
        return tokens[0] if _is_one(ids) else tokens

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text, in UTF-8. It may be part of a character."""
        return self._tokenizer.token_bytes(*_checked([token_id]))

    def apply_chat_template(
        self,
        conversation: Conversation | Sequence[Conversation],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        chat_template: str | None = None,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """A conversation's token ids as `LLM.chat` makes them, or its text. Or a list of those.

        Other keywords, such as `tools` and `continue_final_message`, are as `chat_template_kwargs`.
        If a user has typed a special token, the ids spell it as plain text. Encoding the returned
        text would turn it into that token.
        """
        if refused := variables.keys() & {"return_tensors", "padding", "truncation", "max_length"}:
            raise TypeError(f"{min(refused)} is not supported: ids come as lists, whole")
        variables["add_generation_prompt"] = add_generation_prompt

        def apply(messages: Any) -> str | list[int]:
            text, ids = self._chats.encode(messages, variables, chat_template)
            return ids if tokenize else text

        applied = (
            list(map(apply, conversation)) if are_several(conversation) else apply(conversation)
        )
        return Encoded(input_ids=applied) if return_dict and tokenize else applied


def unwrapped(tokenizer: UserTokenizer) -> Tokenizer:
    """For the library's own code, which needs more than users do."""
    return tokenizer._tokenizer


def _reload(checkpoint: Checkpoint) -> UserTokenizer:
    return UserTokenizer(Tokenizer(checkpoint))


def _is_one(ids: Any) -> bool:
    return isinstance(ids, int) or getattr(ids, "ndim", None) == 0


def _checked(ids: Any) -> tuple[int, ...]:
    return token_ids("ids", [ids] if _is_one(ids) else ids, INT32_MAX)
