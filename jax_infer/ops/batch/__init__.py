"""Bookkeeping of a batch: its rows, its packed tokens and its new tokens."""
