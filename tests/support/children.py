import os
from pathlib import Path


def child_environment(**more):
    """For a process that imports what this one does, and the tests."""
    paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "OMP_NUM_THREADS": "1"} | more
