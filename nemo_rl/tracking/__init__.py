"""What a run shows and stores: the run folder, the terminal, W&B and TensorBoard. Start at logger.py."""
