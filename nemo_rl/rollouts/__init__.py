"""From problems to scored episodes, and from those to a batch."""
