"""Making the programs ready: compiling them in the background, and keeping them on disk."""
