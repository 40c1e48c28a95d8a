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
        parts = name.replace(".modules_to_save.default", "").split(".")
        if any(part.startswith("lora_") for part in parts):
            raise ValueError(f"{name} is part of a LoRA adapter: merge that into the weights first")
        names.setdefault(".".join(part for part in parts if part not in _WRAPPERS), name)

    # A trainer may save the model as one of its attributes, or save only the model's body.
    prefixes = {name.partition("layers.0.")[0] for name in names if ".layers.0." in f".{name}"}
    if not prefixes or f"{root}." in prefixes:
        return names
    if len(prefixes) > 1:
        raise ValueError(f"there are several models here, under {sorted(prefixes)}: keep one")
    (body,) = prefixes
    usual = {f"{root}.{n.removeprefix(body)}": names[n] for n in names if n.startswith(body)}
    heads = [name for name in names if f".{name}".endswith(f".{HEAD}.weight")]
    if len(heads) > 1:
        raise ValueError(f"there are several heads here, {heads}: keep one")
    return usual | {f"{HEAD}.weight": names[head] for head in heads}
