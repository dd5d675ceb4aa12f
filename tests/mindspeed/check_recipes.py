"""The first stage of each training script that comes with MindSpeed-LLM, at its full size."""

import re

from installation import TRAINER, rehearse_and_keep

RECIPES = [
    script
    for script in sorted((TRAINER / "examples/mcore").rglob("*.sh"))
    if re.search(rb"(pre|post)train_\w+\.py", script.read_bytes())
]


def verdict_of(script):
    text = script.read_bytes()
    # Only Llama 2's recipes leave the vocabulary to their tokenizer.
    options = [] if b"vocab-size " in text else ["--vocab-size", 32000]
    device = "a3" if "a3" in script.stem.lower().split("_") else "910b2"
    name = f"recipes/{script.parent.name}-{script.stem}"
    return rehearse_and_keep(name, script, "--stages", 0, "--quick", "--device", device, *options)


def test_nine_in_ten_recipes_rehearse():
    verdicts = {script.name: verdict_of(script) for script in RECIPES}
    failures = {name: verdict["error"] for name, verdict in verdicts.items() if not verdict["starts"]}
    assert RECIPES and len(failures) <= len(RECIPES) // 10, failures
