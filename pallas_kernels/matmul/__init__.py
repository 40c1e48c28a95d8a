"""Matrix products for a few tokens, with the work around them fused in."""
