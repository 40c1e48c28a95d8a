"""The Flax NNX layers that models are built from. `jax_infer.models` exports the public ones."""
