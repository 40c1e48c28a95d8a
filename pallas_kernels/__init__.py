"""The Mosaic GPU kernels behind `jax_infer.ops`. Private: nothing here is a stable interface.

Each kernel's file holds its body and its launch. Its `limit` function returns the reason why the
kernel cannot take some shapes, or None if it can. A name that ends in `_gmem` or `_smem` is a ref
to global or shared memory. A tile is the part of an array that one thread block holds in registers.
"""
