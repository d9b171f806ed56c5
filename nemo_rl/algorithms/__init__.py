"""The built-in algorithms, one module each, with the losses and the advantage estimators that they use.

Like a user's algorithm, they use only the public names of `nemo_rl`. These names are imported on first use, so an
algorithm's module, with its config, loads without torch.
"""
