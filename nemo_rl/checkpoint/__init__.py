"""Checkpoints: their folders, saving and pruning them during a run, and exporting them as Hugging Face folders."""
