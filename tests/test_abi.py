"""The C ABI only grows. `fixtures/abi.txt` has what was released: add to it, and change no line of it."""

import re

from conftest import ROOT


def declarations(header):
    """Functions without their parameters' names, whole structures, and constants, one a line."""
    code = re.sub(r"//.*|/\*(?s:.*?)\*/", "", header)
    constants = re.findall(r"^(?:#define)? +(PA_\w+) (?:= )?(\w+)", code, re.MULTILINE)
    types = re.findall(r"typedef (?:struct \w+ {[^}]*}|uint\w+) \w+;", code)
    functions = re.findall(r"^\w[\w *]*\bpa_\w+\([^)]*\);", code, re.MULTILINE)
    functions = [re.sub(r"(?<=[ *])\w+(?=[,)])", "", function) for function in functions]
    return {" ".join(line.split()) for line in [*map(" = ".join, constants), *types, *functions]}


def test_the_header_is_the_released_abi_and_what_was_added_to_it():
    released = set((ROOT / "tests/fixtures/abi.txt").read_text().splitlines())
    present = declarations((ROOT / "include/profile_agent.h").read_text())
    assert released - present == set(), "these have changed or gone"
    assert present - released == set(), "add these to tests/fixtures/abi.txt"


def test_a_change_would_be_seen():
    header = (ROOT / "include/profile_agent.h").read_text()
    for old, new in [
        ("uint32_t peer", "uint64_t peer"),
        ("ORDER = 2", "ORDER = 9"),
        ("(uint32_t index", "(int i"),
    ]:
        assert len(declarations(header) - declarations(header.replace(old, new))) == 1
