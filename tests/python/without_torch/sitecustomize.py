"""With this folder on PYTHONPATH, Python behaves as if PyTorch and Triton were not installed."""

import sys
from importlib.machinery import PathFinder


class FinderWithoutTorch(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in ("torch", "triton") else super().find_spec(name, path, target)


sys.meta_path[sys.meta_path.index(PathFinder)] = FinderWithoutTorch
