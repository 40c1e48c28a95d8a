"""`python -m jax_infer`, for a source tree that is not installed."""

import sys

from jax_infer.cli import command

if __name__ == "__main__":
    sys.exit(command())
