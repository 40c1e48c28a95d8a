"""Reading checkpoints, from a folder or the Hugging Face hub."""
