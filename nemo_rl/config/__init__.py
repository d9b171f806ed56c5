"""From a user's file, dict and overrides to a validated config. Each section's class stands beside its component."""
