"""The parts of the math grader, whose entry is `rewards/math.py`."""
