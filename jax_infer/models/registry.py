"""The built-in families. To add one, write its file and list it here."""

from collections.abc import Mapping
from typing import Any

from jax_infer.models.bamba import Bamba
from jax_infer.models.config import identify
from jax_infer.models.decoder import Decoder
from jax_infer.models.llama import Llama
from jax_infer.models.mamba2 import Mamba2
from jax_infer.models.qwen2 import Qwen2
from jax_infer.models.qwen3 import Qwen3

# A config that names no family is taken to be the first's.
FAMILIES: list[type[Decoder]] = [Llama, Qwen2, Qwen3, Mamba2, Bamba]


def family_of(config: Mapping[str, Any]) -> type[Decoder]:
    by_config_class = {family._config_class: family for family in FAMILIES}
    return by_config_class[identify(config, among=list(by_config_class))]
