"""From a user's files, a hub data set or Python objects to the rows that an algorithm trains on.

Start at `prepare.py`. A source (`sources.py`) yields rows, a converter (`converter.py`) turns each into a record of
bytes, and the records are kept in a cache file (`cache.py`). `order.py` then chooses the rows of each step.
"""
