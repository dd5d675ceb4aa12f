"""The first stage of each training script that comes with MindSpeed-LLM, at its full size."""

import re

from installation import TRAINER, rehearse

RECIPES = [
    script
    for script in sorted((TRAINER / "examples/mcore").rglob("*.sh"))
    if re.search(rb"(pre|post)train_\w+\.py", script.read_bytes())
]


def test_nine_in_ten_recipes_rehearse():
    failures = {}
    for script in RECIPES:
        # A few leave the vocabulary to a tokenizer, and most of those are Llama 2's.
        options = [] if b"vocab-size " in script.read_bytes() else ["--vocab-size", 32000]
        verdict = rehearse(script, "--stages", 0, "--quick", *options)
        if not verdict["starts"]:
            failures[script.name] = verdict["error"]
    assert RECIPES and len(failures) <= len(RECIPES) // 10, failures
