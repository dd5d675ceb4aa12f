"""The operator database, from real traces of torch.profiler."""

import json

from conftest import cli

TRACED = """
    import sys, torch
    from torch.profiler import profile

    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    for rows, name in [(16, "short.json"), (48, "long.json.gz")]:
        with profile(record_shapes=True) as trace:
            for _ in range(3):
                layer(torch.ones(2, rows, 64)).sum().backward()
        trace.export_chrome_trace(name)
"""


def test_real_traces_are_imported_once_and_price_other_shapes(job):
    traced = job(TRACED)
    traced.plain()

    def ops(*arguments):
        return json.loads(cli("ops", *arguments, "--db", "ops.db", "--json", cwd=traced.folder).stdout)[
            "results"
        ]

    ops("import", "short.json")
    events = json.loads((traced.folder / "short.json").read_text())["traceEvents"]
    products = [
        event["dur"]
        for event in events
        if event.get("name") == "aten::mm" and event["args"]["Input Dims"] == [[32, 64], [64, 192]]
    ]
    stored = ops("list")
    (product,) = [row for row in stored if (row["type"], row["input_shapes"]) == ("aten::mm", "32,64;64,192")]
    assert product["calls"] == len(products) == 3
    assert abs(product["duration_us"] - sum(products) / 3) < 0.01
    assert (product["dtype"], product["environment"]["device"]) == ("fp32", "cpu")
    types = {row["type"] for row in stored}
    assert "aten::_scaled_dot_product_flash_attention_for_cpu_backward" in types
    assert not types & {"aten::linear", "aten::view", "AddmmBackward0"}

    unseen = ops("predict", "long.json.gz")
    assert all(row["duration_us"] > 0 for row in unseen)
    assert "estimated" in {row["source"] for row in unseen}
    assert [file["already_imported"] for file in ops("import", ".")] == [False, True]
    assert {row["source"] for row in ops("predict", "long.json.gz")} == {"measured"}
