"""The server's options and limits."""

import dataclasses
import os
from collections.abc import Mapping, Sequence

from jax_infer.ops.checks import flag, integer, refuse, text
from jax_infer.text.replies import TOOL_PARSERS


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """How to serve a model.

    Attributes:
        served_model_name: What clients give as `model`.
        api_key: Every path but /health then needs the header `Authorization: Bearer <key>`.
        allow_remote: Answer other machines even without a key.
        allowed_hosts: Without a key, the server's names in URLs, beside localhost and addresses.
        tool_call_parser: As in vLLM, such as "hermes" or "mistral". By default, the one that reads
            the calls that the chat template writes.
        max_body_bytes: Of a request. A larger one gets 413.
        max_queued: The most outputs that may be running or waiting. Further requests get 429.
        lora_modules: The folder or hub name of each LoRA adapter, by what clients give as `model`.
    """

    served_model_name: str = "default"
    api_key: str | None = dataclasses.field(default=None, repr=False)
    allow_remote: bool = False
    allowed_hosts: Sequence[str] = ()
    tool_call_parser: str | None = None
    max_body_bytes: int = 16 * 2**20
    max_queued: int = 8192
    lora_modules: Mapping[str, str | os.PathLike[str]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        text("served_model_name", self.served_model_name)
        if not (self.api_key is None or (isinstance(self.api_key, str) and self.api_key.strip())):
            raise ValueError("api_key must be None or a text that is not empty")
        flag("allow_remote", self.allow_remote)
        if isinstance(self.allowed_hosts, str):
            raise refuse("allowed_hosts", "a list of names", self.allowed_hosts)
        if self.tool_call_parser not in (None, *TOOL_PARSERS):
            raise refuse("tool_call_parser", f"one of {list(TOOL_PARSERS)}", self.tool_call_parser)
        integer("max_body_bytes", self.max_body_bytes, low=1)
        integer("max_queued", self.max_queued, low=1)
        modules = self.lora_modules
        if not isinstance(modules, Mapping) or self.served_model_name in modules:
            raise refuse("lora_modules", "folders by names other than the model's", modules)

    @property
    def answers_other_machines(self) -> bool:
        return self.api_key is not None or self.allow_remote
