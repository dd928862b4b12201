"""Getting accuracy back after lossy rewrites, with the original model as the teacher and no labels."""
