"""vLLM's worker imports this, to make its random weights behave like real ones."""

from typing import Any

import torch
from vllm.model_executor.models.llama_eagle3 import Eagle3LlamaForCausalLM

# vLLM only learns that a head has its own `lm_head` when it reads the checkpoint. Without one, the
# head would use the target's, which is five times as large, and vLLM would look slower than it is.
Eagle3LlamaForCausalLM.has_own_lm_head = True


class Extension:
    """What `worker_extension_cls` names. Its methods become the worker's."""

    @torch.inference_mode()
    def spread_routing(self: Any, embedding_std: float, tokens: int) -> list[list[int]]:
        """Give the routers weights like jax_infer's. Returns each layer's experts' loads."""
        model, loads = self.get_model().model, []
        x = model.embed_tokens.weight.normal_(std=embedding_std)[:tokens]
        for layer in model.layers:
            layer.post_attention_layernorm.weight.fill_(1)
            logits = (x / embedding_std) @ layer.mlp.gate.weight.normal_(std=0.02).T
            ids = logits.topk(model.config.num_experts_per_tok).indices
            loads.append(ids.ravel().bincount().tolist())
        return loads
