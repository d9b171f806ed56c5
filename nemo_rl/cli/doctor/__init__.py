"""`nemo-rl doctor`: checks that this machine can run a job."""
