"""What all the kernels share."""
