"""Running a model's Python programs in a sandbox. Start at `run.py`. The folder `inside/` is what runs in there."""
