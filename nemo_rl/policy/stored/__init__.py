"""A checkpoint's tensors, which both workers store alike: in parts, under transformers' names and shapes."""
