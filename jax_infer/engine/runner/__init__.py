"""The device's side of the engine: the weights, the caches and the compiled programs."""
