"""Make docs/performance.md from the JSON in benchmarks/results."""

import collections
import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.record import RESULTS
from benchmarks.steps import GAPS, PHASES

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
TEMPLATE = Path(__file__).with_name("performance.template.md")

OF_OPS = "sampling", "ops", "rope", "mamba2"
OF_MODELS = "generate", "serving", "agreement", "qwen3"
OTHER_ROPES = {
    "rope_64": "64",
    "rope_80": "80",
    "rope_96": "96",
    "rope_256": "256",
    "rope_128_interleaved": "128, interleaved",
    "rope_128_partial": "128, half rotated",
}
PACKED_SCANS = {
    "one_prompt": "one prompt of 8,192 tokens",
    "32_prompts": "32 prompts of 256",
    "a_prompt_among_decodes": "a prompt of 257 beside 255 single tokens",
}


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


def busy(run: dict[str, Any]) -> float:
    """The µs that the GPU works in a decode step."""
    return sum(run["profile"].get(phase, 0) for phase in PHASES)


def serving(results: dict[str, Any]) -> dict[str, str]:
    """The tables that benchmarks.serving fills, by their names in the template."""
    runs = {
        "one request, 256 in, 256 out": results["single"],
        "256 requests, 128 in, 128 out": results["batch"],
        "the same, with a wait after each step": results["batch_waiting"],
    }
    mixed, starts = results["mixed"], (results[f"{kind}_warmup"] for kind in ("cold", "cached"))

    counts = "tokens in", "tokens out", "seconds", "output tokens/s"

    def across(name: str, figure: Callable[[dict[str, Any]], str]) -> list[str]:
        return [name, *map(figure, runs.values())]

    def profiled(name: str) -> list[str]:
        return across(name, lambda run: f"{run['profile'][name]:,.0f}")

    return {
        "steps": table(
            ["", *runs],
            [
                across("seconds for the call", lambda run: f"{run['seconds']:.3f}"),
                across("output tokens/s", lambda run: f"{run['tokens_per_second']:,}"),
                across("µs from step to step", lambda run: f"{run['step_us']:,.0f}"),
                across("µs that the GPU works", lambda run: f"{busy(run):,.0f}"),
                across("GPU idle", lambda run: f"{1 - busy(run) / run['step_us']:.1%}"),
            ],
        ),
        "phases": table(
            ["", *runs],
            (
                profiled(n)
                for n in (*PHASES, *GAPS, "launches")
                if n in results["single"]["profile"]
            ),
        ),
        "traffic": table(
            [*counts, "ms to first token", "ms between tokens", "compilations"],
            [
                [
                    f"{mixed[n]:,}"
                    for n in ("tokens_in", "tokens_out", "seconds", "tokens_per_second")
                ]
                + ["{:,} / {:,}".format(*mixed[n]) for n in ("first_token_ms", "between_tokens_ms")]
                + [mixed["compilations"]]
            ],
        ),
        "long_prompts": table(
            ["tokens", "ms to first token", "ms between tokens", "peak GB", "MB above rest"],
            (
                [
                    f"{row['tokens']:,}",
                    row["first_token_ms"],
                    row["between_tokens_ms"],
                    f"{row['peak_bytes'] / 1e9:.2f}",
                    f"{(row['peak_bytes'] - row['resting_bytes']) / 1e6:.0f}",
                ]
                for row in results["long"]
            ),
        ),
        "warmup": table(
            ["compilation cache", "seconds", "programs"],
            (
                [name, start["seconds"], start["programs"]]
                for name, start in zip(("empty", "filled"), starts, strict=True)
            ),
        ),
    }


def qwen3_steps(variants: dict[str, Any]) -> str:
    def figures(run: dict[str, Any]) -> list[str]:
        return [f"{x:,.0f}" for x in (busy(run), run["profile"]["launches"], run["step_us"])]

    columns = "µs of GPU work", "launches", "µs a step"
    return table(
        ["", *(f"{batch}: {column}" for batch in (1, 256) for column in columns)],
        ([name, *figures(v["single"]), *figures(v["batch"])] for name, v in variants.items()),
    )


def side_by_side(tables: dict[str, list[dict[str, Any]]], lines: dict[str, str]) -> str:
    """A line for each of some tables that have one size, and a column for each variant."""
    return table(
        ["", *(row["variant"] for row in tables[next(iter(lines))])],
        (
            [line, *(f"{row['warm_us']:,.0f}" for row in tables[name])]
            for name, line in lines.items()
        ),
    )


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
    records = {n: json.loads((RESULTS / f"{n}.json").read_text()) for n in OF_OPS + OF_MODELS}
    tables = collections.defaultdict(list)
    for row in (row for name in OF_OPS for row in records[name]["results"]):
        tables[row["table"]].append(row)
    walls = [[row["variant"], f"{row['wall_us']:,.0f}"] for row in tables.pop("segment_ids_wall")]
    other_ropes = [
        row | {"variant": f"{label}: {row['variant']}"}
        for name, label in OTHER_ROPES.items()
        for row in tables[name]
    ]
    qwen3 = records["qwen3"]["results"]
    return TEMPLATE.read_text("utf-8").format(
        provenance=provenance(records),
        generation=generation(records["generate"]["results"]),
        agreement=agreement(records["agreement"]["results"]),
        qwen3_agreement=agreement(qwen3["agreement"]),
        qwen3_steps=qwen3_steps(qwen3["steps"]),
        top_p_mean=op_table(tables["top_p"], "warm_mean_us"),
        other_ropes=op_table(other_ropes),
        segment_ids_wall=table(["", "µs on the host's clock"], walls),
        packed_scans=side_by_side(tables, PACKED_SCANS),
        **serving(records["serving"]["results"]),
        **{name: op_table(rows) for name, rows in tables.items()},
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
