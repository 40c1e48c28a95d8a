"""The ops of Mamba2 layers."""
