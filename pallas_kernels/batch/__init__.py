"""Bookkeeping of a batch: moving rows, and labelling packed tokens."""
