"""The search of `optimize`. It builds every candidate with the stages of `convert` and `export`."""
