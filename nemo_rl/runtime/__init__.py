"""Where workers run: in this process, on Ray, or in child processes."""
