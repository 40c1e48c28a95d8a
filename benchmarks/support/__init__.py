"""What the benchmarks share: model shapes, inputs, peers and timers."""
