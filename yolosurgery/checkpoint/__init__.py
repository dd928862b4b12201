"""Safe reading, atomic writing, and what each release expects of a checkpoint."""
