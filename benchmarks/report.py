"""Make docs/performance.md from the JSON in benchmarks/results."""

import collections
import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.record import RESULTS

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
TEMPLATE = Path(__file__).with_name("performance.template.md")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines: list[Sequence[object]] = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def provenance(records: dict[str, Any]) -> str:
    return table(
        ["benchmark", "GPU", "commit", "versions"],
        (
            [
                f"`python -m benchmarks.{name}`",
                record["gpu"],
                record["commit"],
                ", ".join(
                    f"{package} {version}" for package, version in record["versions"].items()
                ),
            ]
            for name, record in records.items()
        ),
    )


def generation(rows: list[dict[str, Any]]) -> str:
    def line(row: dict[str, Any]) -> list[object]:
        traced = "launches" in row
        return [
            row["engine"],
            f"{statistics.median(row['seconds']):.2f}",
            len(row["seconds"]),
            f"{row['tokens_per_second']:,}",
            f"{row['device_seconds']:.2f}" if traced else "not traced",
            f"{row['launches']:,}" if traced else "",
            row.get("compile_seconds", ""),
        ]

    header = ["engine", "seconds", "runs", "tokens/s", "device seconds", "launches", "compile s"]
    return table(header, map(line, rows))


def agreement(rows: list[dict[str, Any]]) -> str:
    def errors(row: dict[str, Any], prefix: str) -> str:
        if f"{prefix}max_error" not in row:
            return ""
        return f"{row[f'{prefix}max_error']:.2g} / {row[f'{prefix}mean_error']:.2g}"

    return table(
        ["dtype", "RoPE base", "jax_infer, max / mean", "transformers, max / mean", "agrees"],
        (
            [
                r["dtype"],
                r["rope_base"],
                errors(r, ""),
                errors(r, "transformers_"),
                "yes" if r["agrees"] else "no",
            ]
            for r in rows
        ),
    )


def op_table(rows: list[dict[str, Any]], figure: str = "warm_us") -> str:
    def cell(row: dict[str, Any]) -> str:
        cold = f" ({row['cold_us']:,.1f})" if figure == "warm_us" and "cold_us" in row else ""
        return f"{row[figure]:,.1f}{cold}"

    sizes, lines = list(dict.fromkeys(row["size"] for row in rows)), []
    for variant in dict.fromkeys(row["variant"] for row in rows):
        own = [row for row in rows if row["variant"] == variant]
        cells = {row["size"]: cell(row) for row in own}
        launches = " to ".join(
            dict.fromkeys(str(f(r["launches"] for r in own)) for f in (min, max))
        )
        lines.append([variant, *(cells.get(size, "") for size in sizes), launches])
    return table(["", *(f"{size:,}" for size in sizes), "launches"], lines)


def page() -> str:
    records = {
        name: json.loads((RESULTS / f"{name}.json").read_text())
        for name in ("sampling", "generate", "agreement", "ops")
    }
    tables = collections.defaultdict(list)
    for row in records["sampling"]["results"] + records["ops"]["results"]:
        tables[row["table"]].append(row)
    return TEMPLATE.read_text("utf-8").format(
        provenance=provenance(records),
        generation=generation(records["generate"]["results"]),
        agreement=agreement(records["agreement"]["results"]),
        top_p_mean=op_table(tables["top_p"], "warm_mean_us"),
        **{name: op_table(rows) for name, rows in tables.items()},
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
