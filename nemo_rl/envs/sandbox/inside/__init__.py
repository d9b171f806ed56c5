"""The code that runs inside the sandbox. It may import only the standard library and this folder.

There are up to three processes. The supervisor (`supervisor.py`) enforces the limits. The program's process runs the
model's code. The tester (`tester.py`) runs the tests, and reaches the program's functions through `peer.py`.
"""
