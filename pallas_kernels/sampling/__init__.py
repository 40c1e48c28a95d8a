"""Penalties, filters, the draw and logprobs."""
