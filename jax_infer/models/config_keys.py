"""The keys of a config.json, completed as transformers would and checked as they are read."""

from collections.abc import Mapping
from typing import Any

from jax_infer.models.families import Family, identify
from jax_infer.ops.checks import INT32_MAX, integer, refuse


class ConfigKeys(dict[str, Any]):
    """The config with its family's defaults, and without the keys that are null."""

    def __init__(self, config: Mapping[str, Any], family: Family) -> None:
        if not isinstance(config, Mapping):
            raise refuse("config", "the mapping in config.json", config)
        identify(config, among=[family])
        whole = {**family.defaults, **config, "model_type": family.model_type}
        super().__init__((key, value) for key, value in whole.items() if value is not None)

    def size(self, key: str, default: int | None = None, most: int = INT32_MAX) -> int:
        return integer(key, self.get(key, default), low=1, high=most)

    def flag(self, key: bool | str, default: bool = False) -> bool:
        """Where a family has no key for a flag, it gives the value itself."""
        value = key if isinstance(key, bool) else self.get(key, default)
        if value not in (True, False):
            raise refuse(str(key), "true or false", value)
        return bool(value)
