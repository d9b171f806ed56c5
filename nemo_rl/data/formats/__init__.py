"""A reader for each kind of file. All stream, except the pickle in npy.py."""
