"""Matrix products, with the work around them fused in."""
