"""`nemo-rl estimate`, which runs the real policy worker on a simulated GPU to say whether a job fits.

command.py sets up the simulations and prints the result. Each simulation runs rank.py in a child process.
generator.py adds the generator's memory, and verdict.py turns the figures into a verdict and advice. The simulated GPU
itself is in `nemo_rl.compat.simulated_gpu`.
"""
