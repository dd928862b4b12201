"""From a runner's named arrays to predictions that can be compared."""
