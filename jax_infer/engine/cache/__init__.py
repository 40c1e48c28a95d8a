"""The host's books of the KV cache and the recurrent states."""
