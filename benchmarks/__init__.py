"""Benchmarks for an NVIDIA GPU. Each writes JSON, from which `report` makes docs/performance.md."""
