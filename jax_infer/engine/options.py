"""The options of an `LLM`. The command makes its engine flags from these fields."""

import argparse
import dataclasses
import os
from typing import Any, get_args

from jax.sharding import Mesh
from jax.typing import DTypeLike

from jax_infer.engine.speculative.config import SpeculativeConfig
from jax_infer.ops.checks import TOP_P, flag, float_dtype, integer, refuse
from jax_infer.ops.implementation import Implementation, choose
from jax_infer.sampling import Limits
from jax_infer.sampling.limits import checked_limits

_DTYPES = "float32", "bfloat16", "float16"
_KV_CACHE_DTYPES = "auto", "fp8", "fp8_e4m3"
_MOST_LORA_RANK, _MOST_LORAS = 512, 256


def _flag(text: str, default: Any = None, *, affects_results: bool = False, **parsing: Any) -> Any:
    """A field that is also a flag. `parsing` is as for argparse's `add_argument`."""
    metadata = {"flag": {"help": text, **parsing}, "affects_results": affects_results}
    return dataclasses.field(default=default, metadata=metadata)


def _count(text: str, **options: Any) -> Any:
    return _flag(text, type=int, metavar="N", **options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """`LLM`'s docstring describes each. They are checked at once, before any download."""

    revision: str | None = _flag(
        "a branch, tag or commit of a model on the hub", metavar="NAME", affects_results=True
    )
    dtype: DTypeLike = _flag(
        "default: the checkpoint's on a GPU, float32 on a CPU",
        "auto",
        choices=["auto", *_DTYPES],
        affects_results=True,
    )
    state_dtype: DTypeLike | None = _flag(
        "of recurrent states; default: float32", choices=_DTYPES, affects_results=True
    )
    kv_cache_dtype: str = _flag(
        "default: the model's dtype", "auto", choices=_KV_CACHE_DTYPES, affects_results=True
    )
    quantization: str | None = _flag(
        "quantise 16-bit weights as they load", choices=["fp8"], affects_results=True
    )
    max_model_len: int | None = _count(
        "most tokens of prompt and output together", affects_results=True
    )
    max_num_seqs: int | None = _count("most requests that run at once")
    max_num_batched_tokens: int | None = _count("most tokens in a step")
    kv_cache_bytes: int | None = _count("most memory for the KV cache and states")
    gpu_memory_utilization: float | None = _flag(
        "share of JAX's GPU memory for the weights and the caches", type=float, metavar="X"
    )
    enable_prefix_caching: bool = _flag(
        "reuse the prefixes of earlier prompts; default: on",
        True,
        action=argparse.BooleanOptionalAction,
    )
    data_parallel_size: int = _count("replicas of the model, on devices of their own", default=1)
    implementation: Implementation | None = _flag(
        "default: the fastest here", choices=get_args(Implementation)
    )
    compilation_cache: str | os.PathLike[str] | None = _flag(
        "keep compiled programs here; default: jax_infer in your cache folder", metavar="FOLDER"
    )
    enable_lora: bool = False
    max_lora_rank: int = 16
    max_loras: int = 4
    tokenizer: str | os.PathLike[str] | None = None
    tensor_parallel_size: int = 1
    mesh: Mesh | None = None
    seed: int | None = None
    limits: Limits = Limits()
    speculation: SpeculativeConfig | None = None

    def __post_init__(self) -> None:
        choose("LLM", self.implementation)
        checked_limits(self.limits)
        if not isinstance(self.tokenizer, str | os.PathLike | None):
            raise refuse("tokenizer", "a hub name or a folder", self.tokenizer)
        checks = {
            "state_dtype": float_dtype,
            "max_num_seqs": lambda name, value: integer(name, value, low=1),
            "max_num_batched_tokens": lambda name, value: integer(name, value, low=1),
            "gpu_memory_utilization": TOP_P.scalar,
            "seed": lambda name, value: integer(name, value, low=0, high=2**64 - 1),
        }
        for name, check in checks.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(name, value))
        flag("enable_prefix_caching", self.enable_prefix_caching)
        flag("enable_lora", self.enable_lora)
        integer("max_lora_rank", self.max_lora_rank, low=1, high=_MOST_LORA_RANK)
        integer("max_loras", self.max_loras, low=1, high=_MOST_LORAS)
        if self.quantization not in (None, "fp8"):
            expected = "'fp8', or None as for a checkpoint that is quantised already"
            raise refuse("quantization", expected, self.quantization)
        if self.kv_cache_dtype not in _KV_CACHE_DTYPES:
            raise refuse("kv_cache_dtype", "'auto' or 'fp8'", self.kv_cache_dtype)
        for name in ("data_parallel_size", "tensor_parallel_size"):
            if integer(name, size := getattr(self, name), low=1) > 1 and self.mesh is not None:
                raise refuse(name, "1 beside a mesh, which is one replica's devices", size)
        if self.kv_cache_bytes is not None and self.gpu_memory_utilization is not None:
            raise ValueError("give kv_cache_bytes or gpu_memory_utilization, not both")


FLAG_FIELDS = [field for field in dataclasses.fields(EngineOptions) if "flag" in field.metadata]
