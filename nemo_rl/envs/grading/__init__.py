"""The parts of the math grader, whose entry is `nemo_rl.envs.math.is_correct`."""
