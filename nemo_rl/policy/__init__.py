"""The model under training: the driver's handle on it, and the workers behind that."""
