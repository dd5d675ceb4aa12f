"""How well `ops predict` estimates operators that the database lacks.

Usage: python benches/operators.py kernel_details.csv [--program PATH] [--worst N]

Leaves out one shape at a time (of types that have another), then one whole type at a time, imports
the rest, and prints the absolute error of the rows left out as a share of their total duration.
"""

from __future__ import annotations

import argparse
import csv
import json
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


def score(program: Path, rows: list[Row], scored: list[Row], key: Callable[[Row], str], worst: int) -> str:
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in scored:
        groups[key(row)].append(row)
    errors = []
    for name, asked in groups.items():
        predicted = predict(program, [row for row in rows if key(row) != name], asked)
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
    print("a shape left out:", score(options.program, rows, with_another, shape, options.worst))
    print("a type left out: ", score(options.program, rows, rows, lambda row: row["Type"], options.worst))


if __name__ == "__main__":
    main()
