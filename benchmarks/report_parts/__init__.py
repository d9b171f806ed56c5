"""The parts of `benchmarks/gpu_report.py`, and the code that runs them and writes their report.

A *part* is a function that checks or measures one thing, and writes its findings to a `section.Section`. The parts are
in `machine.py`, `kernels.py`, `learning.py`, `training.py`, `decoding.py`, `estimates.py` and `trl_speed.py`.
`runner.py` runs each in a process of its own, which is `child.py`, and `markdown.py` turns the results into the report.

Only the parts import torch. So the command's own process never touches the GPU, and no fault of the GPU can end it.
"""
