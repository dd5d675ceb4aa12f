"""Fills the wheel with what `scripts/install` makes, so that both ways give the same layout."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class WheelContents(BuildHookInterface):  # type: ignore[misc]
    """`PROFILE_AGENT_BUILD` names a finished build, and `PROFILE_AGENT_PLATFORM` its platform tag."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        built = os.environ.get("PROFILE_AGENT_BUILD")
        if not built and not shutil.which("cargo"):
            raise RuntimeError(
                "building profile-agent takes Rust 1.88 or later; or install one of its wheels"
            )
        self._prefix = Path(tempfile.mkdtemp())
        install = ["bash", str(Path(self.root, "scripts/install")), str(self._prefix)]
        subprocess.run([*install, built] if built else install, check=True)
        for part in self._prefix.iterdir():
            if part.name == "bin":
                build_data["shared_scripts"][str(part / "profile-agent")] = "profile-agent"
            else:
                build_data["shared_data"][str(part)] = part.name
        build_data["pure_python"] = False
        tag = os.environ.get("PROFILE_AGENT_PLATFORM", f"linux_{platform.machine()}")
        build_data["tag"] = f"py3-none-{tag}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._prefix)
