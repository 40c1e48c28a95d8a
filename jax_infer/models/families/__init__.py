"""A file for each built-in family: its config, its layer, and the names of its tensors."""
