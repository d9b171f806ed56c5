"""A running job: what its loop works with, and all that comes before and around that loop."""
