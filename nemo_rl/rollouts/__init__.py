"""From problems to scored groups of episodes: the runner that plays them, and the buffer that hands them to steps."""
