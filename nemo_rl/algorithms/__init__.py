"""The built-in algorithms, one module each, with the losses and the advantage estimators that they use.

They are written as a user's algorithm is, on the public names of `nemo_rl`. Those are imported on first use, so an
algorithm's module, with its config, loads without torch.
"""
