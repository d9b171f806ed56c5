"""The models under training: the driver that plans each pass, and the workers that run it on each rank."""
