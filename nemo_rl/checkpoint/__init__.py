"""Saving, finding and exporting checkpoints. docs/checkpoints.md describes the format."""
