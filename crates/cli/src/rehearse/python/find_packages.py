"""Prints where this Python has torch_npu, and the packages whose C++ calls Ascend operators."""

from __future__ import annotations

import importlib.util
import json
import os


def folder_of(package: str) -> str | None:
    spec = importlib.util.find_spec(package)
    folders = list(spec.submodule_search_locations or []) if spec else []
    return os.path.abspath(folders[0]) if folders else None


with_operators = [folder for folder in map(folder_of, ("mindspeed", "mindspeed_llm")) if folder]
print(json.dumps({"torch_npu": folder_of("torch_npu"), "with_operators": with_operators}))
