"""Layers and wiring: the engine that applies Edits to model, EMA, optimizer and yaml, and the lint."""
