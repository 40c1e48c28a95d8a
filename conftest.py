"""Settings for every test, the docstring examples included."""

import atexit
import gc
import os
import shutil
import tempfile

# Test processes share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

gc.set_threshold(50_000, 20, 50)  # tracing makes so many objects that collecting them slows it

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_numpy_rank_promotion", "raise")

if jax.default_backend() == "cpu":  # where most of the suite's time goes into compiling
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # test processes inherit it
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, cache)
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_compilation_cache_max_size", 2**32)  # which also locks its files
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.5)
    jax.config.update("jax_disable_most_optimizations", True)
