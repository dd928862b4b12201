"""Model yamls: their text, the layers that their rows build, and the rows that describe given layers."""
