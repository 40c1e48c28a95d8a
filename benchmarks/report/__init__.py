"""Pages and plots, made from the benchmarks' results."""
