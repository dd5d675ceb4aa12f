"""Whether this rank runs real kernels on a device, with only its peers absent."""

from __future__ import annotations

import os

IS_SOLO = os.environ.get("PROFILE_AGENT_EVIDENCE") == "solo"
