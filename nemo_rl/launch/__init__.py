"""Wiring a validated config into a command. What can be checked without weights is checked before Ray starts."""
