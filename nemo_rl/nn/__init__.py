"""Model parts that every worker shares."""
