"""The layer graph: the engine that applies edits to a model, its EMA, optimizer and yaml; lint, costs and tracing."""
