"""A reader for each file format. Each yields one row at a time, so that no file has to fit in memory."""
