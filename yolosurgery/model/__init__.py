"""What a loaded model is: a Network of layers, its Head, and the Weights that a checkpoint holds of it."""
