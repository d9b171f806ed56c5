"""Recognising the working folder of a job that was submitted with `ray job submit --working-dir`. Imports no Ray."""

from pathlib import Path

# Ray 2.61 unpacks such a folder under this name, and has no public way to ask whether a path lies in one.
WORKING_DIR_FOLDER = "working_dir_files"


def is_in_ray_job_folder(path: Path) -> bool:
    """Whether Ray may delete this absolute path once the job has ended."""
    return WORKING_DIR_FOLDER in path.parts
