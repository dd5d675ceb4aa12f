"""No two modules of a crate depend on each other, directly or through others.

The compiler allows such circles. A module and the one that contains it may use each other; siblings may not.
"""

import re
from collections import defaultdict

import graphlib
import pytest

from conftest import ROOT

CRATES = [ROOT / "src", *sorted(ROOT.glob("crates/*/src"))]
USE = re.compile(r"^\s*(pub(?:\(\w+\))? )?use ([^;]+);", re.MULTILINE)
INNERMOST_GROUP = re.compile(r"([\w:]*)\{([^{}]*)\}")
PATH_IN_CODE = re.compile(r"\b(?:crate|super)(?:::\w+)+")


def read_modules(folder):
    """Each module's code under its path, without comments and tests."""
    modules = {}
    for file in folder.rglob("*.rs"):
        if file.stem not in ("tests", "main"):
            parts = file.relative_to(folder).with_suffix("").parts
            code = file.read_text().split("#[cfg(test)]\nmod tests {")[0]
            modules[parts[:-1] if file.stem in ("mod", "lib") else parts] = re.sub(r"//.*", "", code)
    return modules


def paths_of(use):
    """`a::{b, c as d}` names `a::b` and `a::c`."""

    def spell_out(group):
        return ",".join(group[1] + member for member in group[2].split(",") if member)

    text = re.sub(r"\sas\s+\w+|\s", "", use)
    while "{" in text:
        text = INNERMOST_GROUP.sub(spell_out, text)
    return text.split(",")


class Crate:
    def __init__(self, folder):
        self.modules = read_modules(folder)
        self.exports = {}
        self.uses = []
        for module, code in self.modules.items():
            for public, use in USE.findall(code):
                for path in paths_of(use):
                    self.add(module, path, is_export=bool(public))
            for path in PATH_IN_CODE.findall(USE.sub("", code)):
                self.add(module, path, is_export=False)

    def add(self, module, path, is_export):
        names = tuple(name for name in path.split("::") if name != "self")
        if names[0] == "crate":
            item = names[1:]
        elif names[0] == "super":
            levels = names.count("super")
            item = module[:-levels] + names[levels:]
        elif module + names[:1] in self.modules:
            item = module + names
        else:
            return
        if is_export:
            self.exports[module + item[-1:]] = item
        else:
            self.uses.append((module, item))

    def home(self, item):
        """The module that defines an item, past those that only pass it on."""
        module = item
        while module not in self.modules:
            module = module[:-1]
        source = self.exports.get(item[: len(module) + 1])
        return module if source is None or item == module else self.home(source)

    def circle(self):
        needs = defaultdict(set)
        for user, item in self.uses:
            used = self.home(item)
            differing = [depth for depth, names in enumerate(zip(user, used), 1) if names[0] != names[1]]
            if differing:
                needs["::".join(user[: differing[0]])].add("::".join(used[: differing[0]]))
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as error:
            return error.args[1]
        return []


@pytest.mark.parametrize("folder", CRATES, ids=lambda folder: folder.relative_to(ROOT).as_posix())
def test_a_crate_has_no_circle_of_imports(folder):
    assert Crate(folder).circle() == []


def test_a_circle_through_a_name_that_is_passed_on_is_found(tmp_path):
    (tmp_path / "lib.rs").write_text("mod a;\nmod b;\npub use a::First;\n")
    (tmp_path / "a.rs").write_text("use super::{b::{Second, Third}};\n")
    (tmp_path / "b.rs").write_text("fn second(_: crate::First) {}\n")
    assert set(Crate(tmp_path).circle()) == {"a", "b"}
