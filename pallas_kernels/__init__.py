"""The Mosaic GPU kernels behind `jax_infer.ops`. Private: nothing here is a stable interface.

Each kernel's file holds its body and its launch. A `limit` returns the reason why a kernel cannot
take some shapes, or None if it can.
"""
