"""`nemo-rl estimate`, which runs the real workers on a simulated GPU to say whether a job fits.

command.py sets up the simulations and prints the result. Each simulation runs rank.py in a child process.
generator.py calculates the generator's memory, usage.py adds up all that shares a GPU, and verdict.py and advice.py
turn the sums into the result. The simulated GPU itself is in `nemo_rl.compat.simulated_gpu`.
"""
