"""From the names that trainers and exporters give tensors to those that transformers saves."""

from collections.abc import Iterable

HEAD = "lm_head"

# What torch.compile, DDP, FSDP, activation checkpointing, Fabric and PEFT add to a module's path.
_WRAPPERS = {
    "_orig_mod",
    "module",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
    "base_layer",
}


def usual_names(stored: Iterable[str], root: str) -> dict[str, str]:
    """Each tensor's stored name, by its usual one. `root` usually comes before `.layers.0.`."""
    names: dict[str, str] = {}
    for name in sorted(stored, key=len):  # a name without wrappers comes before its copies
        parts = name.split(".")
        if "lora_A" in parts:
            raise ValueError(f"{name} is part of a LoRA adapter: merge that into the weights first")
        names.setdefault(".".join(part for part in parts if part not in _WRAPPERS), name)

    # A trainer may save the model as one of its attributes, or save only the model's body.
    prefixes = {name.partition("layers.0.")[0] for name in names if ".layers.0." in f".{name}"}
    if not prefixes or f"{root}." in prefixes:
        return names
    if len(prefixes) > 1:
        raise ValueError(f"there are several models here, under {sorted(prefixes)}: keep one")
    (body,) = prefixes
    outer = body.removesuffix(f"{root}.")
    return {
        name.removeprefix(outer)
        if name.startswith(f"{outer}{HEAD}.") or not name.startswith(body)
        else f"{root}.{name.removeprefix(body)}": original
        for name, original in names.items()
    }
