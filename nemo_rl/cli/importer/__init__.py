"""`nemo-rl import`: a recipe of NVIDIA's NeMo RL as a config of ours."""
