"""Speculative decoding: a drafter guesses a few tokens, and the target checks them in one pass."""
