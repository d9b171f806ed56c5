"""What the other packages build on. Nothing here knows a model, an algorithm or Ray."""
