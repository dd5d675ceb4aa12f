"""How well `ops predict` estimates operators that the database lacks.

Usage: python benches/operators.py kernel_details.csv [--program PATH] [--worst N]

Leaves out one shape at a time (of types that have another), then one whole type at a time, imports
the rest, and prints the absolute error of the rows left out as a share of their total duration. Last, each
very large shape is predicted with no shape of its type known that has over a quarter of its elements.
"""

from __future__ import annotations

import argparse
import csv
import json
import math
import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Callable, Dict

Row = Dict[str, str]

DURATION = "Duration(us)"
QUESTION = [
    "Type",
    "Accelerator Core",
    "Input Shapes",
    "Input Data Types",
    "Output Shapes",
    "Output Data Types",
]
LEAST_FAR_ELEMENTS = 1 << 26
BUILT = Path(__file__).resolve().parent.parent / "target" / "release" / "profile-agent"


def write(path: Path, rows: list[Row], columns: list[str]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


def predict(program: Path, known: list[Row], asked: list[Row]) -> list[float]:
    with tempfile.TemporaryDirectory() as name:
        write(Path(name, "known.csv"), known, [*QUESTION, DURATION])
        write(Path(name, "asked.csv"), asked, QUESTION)
        for action, table in [("import", "known.csv"), ("predict", "asked.csv")]:
            command = [str(program.resolve()), "ops", action, table, "--db", "ops.db", "--json"]
            answer = subprocess.run(command, cwd=name, check=True, stdout=subprocess.PIPE).stdout
    results = json.loads(answer)["results"]
    assert all(result["source"] != "measured" for result in results), "a row left out was found"
    return [result["duration_us"] or 0.0 for result in results]


def score(
    program: Path, scored: list[Row], key: Callable[[Row], str], known: Callable[[Row], list[Row]], worst: int
) -> str:
    """`known` gives the rows that may be learnt from when a row is left out."""
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in scored:
        groups[key(row)].append(row)
    errors = []
    for name, asked in groups.items():
        predicted = predict(program, known(asked[0]), asked)
        measured = [float(row[DURATION]) for row in asked]
        error = sum(abs(predicted[index] - time) for index, time in enumerate(measured))
        errors.append((error, sum(measured), sum(predicted) / sum(measured), name))
    total = sum(error[1] for error in errors)
    near = sum(time for _, time, ratio, _ in errors if 0.5 <= ratio <= 2)
    lines = [
        f"{sum(error[0] for error in errors) / total:.1%} over {len(groups)} cases; "
        f"{near / total:.0%} of the time is within a factor of two"
    ]
    for error, _, ratio, name in sorted(errors, reverse=True)[:worst]:
        lines.append(f"    {error / total:5.1%}  x{ratio:.2f}  {name}")
    return "\n".join(lines)


def shape(row: Row) -> str:
    return f"{row['Type']} {row['Input Shapes']}"


def elements(row: Row) -> int:
    """Of the largest operand."""
    tensors = f"{row['Input Shapes']};{row['Output Shapes']}".split(";")
    return max(math.prod(map(int, re.findall(r"\d+", tensor))) for tensor in tensors)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kernels", type=Path)
    parser.add_argument("--program", type=Path, default=BUILT)
    parser.add_argument("--worst", type=int, default=0, help="list the cases that add most to the error")
    options = parser.parse_args()
    with options.kernels.open(newline="", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["Input Shapes"] != "N/A"]
    shapes = defaultdict(set)
    for row in rows:
        shapes[row["Type"]].add(shape(row))
    with_another = [row for row in rows if len(shapes[row["Type"]]) > 1]
    sizes = {shape(row): elements(row) for row in rows}
    far = [row for row in rows if sizes[shape(row)] >= LEAST_FAR_ELEMENTS]

    def other_shapes(asked: Row) -> list[Row]:
        return [row for row in rows if shape(row) != shape(asked)]

    def other_types(asked: Row) -> list[Row]:
        return [row for row in rows if row["Type"] != asked["Type"]]

    def much_smaller(asked: Row) -> list[Row]:
        return [
            row
            for row in rows
            if row["Type"] != asked["Type"] or 4 * sizes[shape(row)] <= sizes[shape(asked)]
        ]

    program, worst = options.program, options.worst
    print("a shape left out:", score(program, with_another, shape, other_shapes, worst))
    print("a type left out: ", score(program, rows, lambda row: row["Type"], other_types, worst))
    print("far larger:      ", score(program, far, shape, much_smaller, worst))


if __name__ == "__main__":
    main()
