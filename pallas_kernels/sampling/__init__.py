"""Penalties, filters, the draw and logprobs.

These files share some terms. A row is one request's logits. A block is 128 consecutive tokens of
the vocabulary, not a CUDA thread block. A peak is a highest logit. A token's weight is its
unnormalised probability, `exp((logit - peak) / temperature)`, and a mass is a sum of weights. A
row's summary is the peak and the mass of each block. The kept tokens are those that pass min-p,
top-k and top-p. A race is the Gumbel-max trick: add Gumbel noise to each log weight, and take the
highest.
"""
