"""Safe reading and atomic writing of checkpoints."""
