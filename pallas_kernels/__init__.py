"""The Mosaic GPU kernels behind `jax_infer.ops`. Private: nothing here is a stable interface.

Each kernel's file holds its limits, its body and its launch. `limit` returns the reason why
the kernel cannot take some shapes, or None if it can.
"""
