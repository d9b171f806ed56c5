"""What a job adds to a training loop: its config, its data, checks before the start, logging, checkpoints, restarts."""
