"""Scoring completions: the math grader, users' functions, and the processes that run them."""
