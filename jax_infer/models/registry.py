"""The built-in families. To add one, write its file and list it here."""

from collections.abc import Mapping
from typing import Any

from jax_infer.models.config import identify
from jax_infer.models.decoder import Decoder
from jax_infer.models.families.bamba import Bamba
from jax_infer.models.families.gemma3 import Gemma3
from jax_infer.models.families.gemma4 import Gemma4
from jax_infer.models.families.gpt_oss import GptOss
from jax_infer.models.families.granite import GraniteMoeHybrid
from jax_infer.models.families.llama import Llama
from jax_infer.models.families.mamba2 import Mamba2
from jax_infer.models.families.mistral import Mistral
from jax_infer.models.families.nemotron_h import NemotronH
from jax_infer.models.families.qwen2 import Qwen2
from jax_infer.models.families.qwen3 import Qwen3
from jax_infer.models.families.qwen3_5 import Qwen3_5, Qwen3_5Moe
from jax_infer.models.families.qwen3_moe import Qwen3Moe

# A config that names no family is taken to be the first's.
FAMILIES: list[type[Decoder]] = [
    Llama,
    Qwen2,
    Qwen3,
    Mamba2,
    Bamba,
    Mistral,
    Gemma3,
    Gemma4,
    Qwen3Moe,
    Qwen3_5,
    Qwen3_5Moe,
    GptOss,
    GraniteMoeHybrid,
    NemotronH,
]


def family_of(config: Mapping[str, Any]) -> type[Decoder]:
    by_config_class = {family._config_class: family for family in FAMILIES}
    return by_config_class[identify(config, among=list(by_config_class))]
