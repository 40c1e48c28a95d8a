"""Make docs/performance.md and benchmarks/README.md from the JSON in benchmarks/results."""

import collections
import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.support.record import RESULTS
from benchmarks.support.shapes import SHAPES
from benchmarks.support.steps import GAPS, PHASES

TEMPLATES = {
    RESULTS.parents[1] / "docs" / "performance.md": Path(__file__).with_name(
        "performance.template.md"
    ),
    RESULTS.with_name("README.md"): Path(__file__).with_name("tables.template.md"),
}

OF_OPS = "sampling", "ops", "rope", "mamba2", "experts", "large_heads", "quantized"
OTHER_ROPES = {
    "rope_64": "64",
    "rope_80": "80",
    "rope_96": "96",
    "rope_256": "256",
    "rope_128_interleaved": "128, interleaved",
    "rope_128_partial": "128, half rotated",
}
LATENCIES = {
    "first_token_ms": "ms to first token",
    "per_token_ms": "ms a token",
    "between_chunks_ms": "ms between chunks",
}
_CONTROLS = {"dtype": "dtype", "rope_base": "RoPE base"}
PACKED_SCANS = {
    "one_prompt": "one prompt of 8,192 tokens",
    "32_prompts": "32 prompts of 256",
    "a_prompt_among_decodes": "a prompt of 257 beside 255 single tokens",
}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines: list[Sequence[object]] = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def provenance(records: dict[str, Any]) -> str:
    """A line for each GPU, commit and set of versions that some benchmarks share."""
    runs = collections.defaultdict(list)
    for name, record in records.items():
        versions = ", ".join(" ".join(pair) for pair in record["versions"].items())
        runs[record["gpu"], record["commit"], versions].append(f"`{name}`")
    return table(
        ["in benchmarks/results", "GPU", "commit", "versions"],
        ([", ".join(names), *run] for run, names in runs.items()),
    )


def span(figures: Iterable[float], form: str = "") -> str:
    """From the least to the greatest, or one figure if those read the same."""
    ordered = sorted(figures)
    return " to ".join(dict.fromkeys(format(x, form) for x in (ordered[0], ordered[-1])))


def versus_vllm(runs: list[dict[str, Any]]) -> str:
    def line(row: dict[str, Any]) -> list[object]:
        ours, theirs = (statistics.median(row[engine]) for engine in ("jax_infer", "vllm"))
        seconds = (f"{x:.3f}" for x in (ours, theirs, row["floor"]))
        return [row["shape"], row["workload"], *seconds, f"{theirs / ours:.2f}", len(row["vllm"])]

    header = ["shape", "workload", "jax_infer", "vLLM", "floor", "vLLM / jax_infer", "runs"]
    terabytes = span((run["ceilings"]["bytes"] / 1e12 for run in runs), ".1f")
    teraflops = span((run["ceilings"]["flops"] / 1e12 for run in runs), ".0f")
    samplers = {"with" if run["vllm_samples_with_flashinfer"] else "without" for run in runs}
    return (
        f"{table(header, (line(row) for run in runs for row in run['rows']))}\n\n"
        f"The floors are at {terabytes} TB/s and {teraflops} TFLOP/s. "
        f"vLLM's sampler ran {' or '.join(sorted(samplers))} FlashInfer."
    )


def servers(rows: list[dict[str, Any]]) -> str:
    def line(row: dict[str, Any], load: str, name: str) -> list[object]:
        own, server = row[load][name], name.replace("vllm", "vLLM")
        arrivals = "at once" if load == "at_once" else f"{row['requests_per_second']} a second"
        times = ("{:,} / {:,}".format(*own[key]) for key in LATENCIES)
        rate, chunk = f"{own['tokens_per_second']:,}", own["tokens_per_chunk"]
        return [row["shape"], arrivals, server, rate, *times, chunk]

    def offline(row: dict[str, Any]) -> list[object]:
        runs = map(row["offline"].get, rows[0]["offline"])
        return [row["shape"], *(f"{statistics.median(own):.2f}" if own else "" for own in runs)]

    loads = "at_once", "at_half"
    header = ["shape", "requests", "server", "tokens/s", *LATENCIES.values(), "tokens a chunk"]
    streams = table(header, (line(r, load, n) for r in rows for load in loads for n in r[load]))
    seconds = table(["seconds without a server", *rows[0]["offline"]], map(offline, rows))
    return f"{streams}\n\n{seconds}"


def formats(results: dict[str, Any]) -> str:
    def line(name: str, runs: dict[str, list[float]]) -> list[object]:
        shape = "gpt-oss-20b" if "MXFP4" in name else "Qwen3-8B"
        engine = name if name.startswith("vLLM") else f"jax_infer in {name}"
        return [shape, engine, *(f"{statistics.median(own):.3f}" for own in runs.values())]

    seconds = results["seconds"]
    times = table(["shape", "engine", *seconds["bfloat16"]], map(line, seconds, seconds.values()))
    return f"{times}\n\nIn MXFP4, our weights take {results['mxfp4_bytes'] / 1e9:.1f} GB."


def fp8_quality(rows: list[dict[str, Any]]) -> str:
    def line(row: dict[str, Any]) -> list[object]:
        figures = (f"{row[key]:.3f}" for key in ("perplexity", "mean_error", "p99_error"))
        return [row["model"], row["form"], *figures, f"{row['same_likeliest']:.1%}"]

    header = ["model", "", "perplexity", "mean change", "99th percentile", "same likeliest token"]
    return table(header, map(line, rows))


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
        ]

    header = ["engine", "seconds", "runs", "tokens/s", "device seconds", "launches"]
    return table(header, map(line, rows))


def busy(run: dict[str, Any]) -> float:
    """The µs that the GPU works in a decode step."""
    return sum(run["profile"].get(phase, 0) for phase in PHASES)


def phases(profiles: dict[str, dict[str, float]]) -> str:
    names = (n for n in (*PHASES, *GAPS, "launches") if all(n in p for p in profiles.values()))
    return table(
        ["", *profiles], ([n, *(f"{p[n]:,.0f}" for p in profiles.values())] for n in names)
    )


def traffic(loads: dict[str, dict[str, Any]]) -> str:
    counts = "tokens in", "tokens out", "seconds", "output tokens/s"
    return table(
        ["", *counts, "ms to first token", "ms between tokens", "compilations"],
        (
            [name]
            + [f"{load[n]:,}" for n in ("tokens_in", "tokens_out", "seconds", "tokens_per_second")]
            + ["{:,} / {:,}".format(*load[n]) for n in ("first_token_ms", "between_tokens_ms")]
            + [load["compilations"]]
            for name, load in loads.items()
        ),
    )


def serving(results: dict[str, Any]) -> dict[str, str]:
    return {
        "traffic": traffic({"mixed": results["mixed"]}),
        "long_prompts": table(
            ["tokens", "ms to first token", "ms a token", "peak GB", "MB above rest"],
            (
                [
                    f"{row['tokens']:,}",
                    row["first_token_ms"],
                    row["per_token_ms"],
                    f"{row['peak_bytes'] / 1e9:.2f}",
                    f"{(row['peak_bytes'] - row['resting_bytes']) / 1e6:.0f}",
                ]
                for row in results["long"]
            ),
        ),
    }


def decode(results: dict[str, Any]) -> dict[str, str]:
    """The tables that benchmarks.decode fills, by their names in the template."""
    runs = {
        "one request, 256 in, 256 out": results["single"],
        "256 requests, 128 in, 128 out": results["batch"],
        "Qwen3-0.6B's shape: one request, 256 in, 256 out": results["qwen3_single"],
    }

    def across(name: str, figure: Callable[[dict[str, Any]], str]) -> list[str]:
        return [name, *map(figure, runs.values())]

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
        "phases": phases({name: run["profile"] for name, run in runs.items()}),
    }


def warmup(results: dict[str, Any]) -> str:
    lines = ([state, start["seconds"], start["programs"]] for state, start in results.items())
    return table(["compilation cache", "seconds", "programs"], lines)


def speculation(rows: list[dict[str, Any]]) -> str:
    def median(run: dict[str, Any]) -> float:
        return float(statistics.median(run["seconds"]))

    def line(row: dict[str, Any]) -> list[object]:
        plain, fixed = row["plain"], row["fixed"]
        runs = fixed, row["adaptive"]
        return [
            f"{row['task']}, `{row['method']}`",
            f"{row['temperature']:g}",
            f"{plain['generated_tokens']:,} in {median(plain):.2f} s",
            f"{fixed['accepted_tokens'] / fixed['draft_rounds']:.2f}",
            *(f"{median(plain) / median(run):.2f}" for run in runs),
            "yes" if all(run["same_tokens"] for run in runs) else "no",
        ]

    header = ["task", "temperature", "tokens without", "tokens accepted per round, of 4"]
    header += ["speed-up, always 4", "speed-up, adaptive", "same tokens"]
    return table(header, map(line, rows))


def rounds(rows: list[dict[str, Any]]) -> str:
    seconds = {
        (row["library"], row["workload"], row["engine"]): statistics.median(row["seconds"])
        for row in rows
    }
    drafts = {"fixed": "always 4", "adaptive": "adaptive"}

    def line(library: str, workload: str, engine: str) -> list[object]:
        without, own = seconds[library, workload, "plain"], seconds[library, workload, engine]
        figures = f"{without:.3f}", f"{own:.3f}", f"{own / without:.3f}"
        return [library.replace("vllm", "vLLM"), workload, drafts[engine], *figures]

    header = ["engine", "workload", "drafts", "seconds without", "seconds with", "ratio"]
    return table(header, (line(*key) for key in seconds if key[2] in drafts))


def bamba(results: dict[str, Any]) -> dict[str, str]:
    load, profiles = results["float32"]["load"], results["float32"]["profiles"]
    loads = {f"{dtype} states": run["load"] for dtype, run in results.items() if "load" in run}
    steps = {"8,192 tokens of prompts": profiles["prompts"], "256 decodes": profiles["decode"]}
    return {
        "bamba_agreement": agreement(results["agreement"]),
        "bamba_traffic": traffic(loads),
        "bamba_phases": phases(steps),
        "bamba_resting": f"{load['resting_bytes'] / 1e9:.1f}",
        "bamba_peak": f"{load['peak_bytes'] / 1e9:.1f}",
    }


def side_by_side(tables: dict[str, list[dict[str, Any]]], lines: dict[str, str]) -> str:
    """A line for each of some tables that have one size, and a column for each variant."""
    return table(
        ["", *(row["variant"] for row in tables[next(iter(lines))])],
        (
            [line, *(f"{row['warm_us']:,.0f}" for row in tables[name])]
            for name, line in lines.items()
        ),
    )


def agreement(rows: list[dict[str, Any]], labels: dict[str, str] = _CONTROLS) -> str:
    """`labels` gives the first columns' headings, by their keys in a row."""

    def errors(row: dict[str, Any], prefix: str) -> str:
        if f"{prefix}max_error" not in row:
            return ""
        return f"{row[f'{prefix}max_error']:.2g} / {row[f'{prefix}mean_error']:.2g}"

    return table(
        [*labels.values(), "jax_infer, max / mean", "transformers, max / mean", "agrees"],
        (
            [
                *(r[key] for key in labels),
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
        launches = span(row["launches"] for row in own)
        lines.append([variant, *(cells.get(size, "") for size in sizes), launches])
    return table(["", *(f"{size:,}" for size in sizes), "launches"], lines)


def page(template: Path) -> str:
    records = {path.stem: json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"))}
    tables = collections.defaultdict(list)
    for row in (row for name in OF_OPS for row in records[name]["results"]):
        tables[row["table"]].append(row)
    walls = [[row["variant"], f"{row['wall_us']:,.0f}"] for row in tables.pop("segment_ids_wall")]
    parts = [[row["variant"], f"{row['warm_mean_us']:.1f}"] for row in tables.pop("parts")]
    other_ropes = [
        row | {"variant": f"{label}: {row['variant']}"}
        for name, label in OTHER_ROPES.items()
        for row in tables[name]
    ]
    qwen3 = records["qwen3"]["results"]

    def by_shape(benchmark: str) -> list[dict[str, Any]]:
        names = (f"{benchmark}_{shape}" for shape in SHAPES)
        return [records[name]["results"] for name in names if name in records]

    return template.read_text("utf-8").format(
        provenance=provenance(records),
        generation=generation(records["generate"]["results"]),
        agreement=agreement(records["agreement"]["results"]),
        smollm2_agreement=agreement(records["smollm2"]["results"]),
        qwen3_agreement=agreement(qwen3["agreement"]),
        families=agreement(records["families"]["results"], {"shape": "shape"}),
        top_p_mean=op_table(tables["top_p"], "warm_mean_us"),
        step_parts=table(["", "mean µs"], parts),
        other_ropes=op_table(other_ropes),
        segment_ids_wall=table(["", "µs on the host's clock"], walls),
        packed_scans=side_by_side(tables, PACKED_SCANS),
        speculation=speculation(records["speculation"]["results"]),
        rounds=rounds(records["rounds"]["results"]),
        warmup=warmup(records["warmup"]["results"]),
        servers=servers(by_shape("versus_vllm_serve")),
        formats=formats(records["formats"]["results"]),
        fp8_quality=fp8_quality(records["fp8_quality"]["results"]),
        versus_vllm=versus_vllm(by_shape("versus_vllm")),
        versus_vllm_newer_jax=versus_vllm([records["versus_vllm_newer_jax"]["results"]]),
        **serving(records["serving"]["results"]),
        **decode(records["decode"]["results"]),
        **bamba(records["bamba"]["results"]),
        **{name: op_table(rows) for name, rows in tables.items()},
    )


if __name__ == "__main__":
    for path, template in TEMPLATES.items():
        path.write_text(page(template), "utf-8")
