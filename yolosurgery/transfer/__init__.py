"""Models put together from other models' tensors: --cfg, a state dict with its yaml, and `merge`."""
