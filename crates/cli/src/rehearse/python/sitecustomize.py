"""Python imports this before the job's program, which is how a rehearsal gets in without editing it."""

import importlib.machinery
import importlib.util
import os
import sys

import _rehearsal


def _run_hidden_sitecustomize() -> None:
    """This file comes first on the path, and so hides any that the installation has."""
    own_folder = os.path.dirname(__file__)
    others = [folder for folder in sys.path if os.path.abspath(folder) != own_folder]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_rehearsal.install()
_run_hidden_sitecustomize()
