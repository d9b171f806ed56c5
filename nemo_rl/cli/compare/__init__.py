"""`nemo-rl compare`: runs side by side, from their folders alone."""
