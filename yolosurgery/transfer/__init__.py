"""Weight transfer into another architecture: --cfg, a state dict with its yaml, and `merge`."""
