"""Draw the README's plot from benchmarks/results/sampling.json."""

import json
from typing import Any

import matplotlib.pyplot as plt

from benchmarks.support.record import RESULTS

BATCHES = (1, 32, 256)
WORKLOADS = {
    "filters": "top-k 50, top-p 0.9",
    "top_p": "top-p 0.9",
    "min_p": "min-p 0.05",
    "temperature": "temperature",
}
# Each with how its variants' names start, its colour, and its bars' offset.
SAMPLERS = {
    "jax_infer": ("pallas", "#1a66cc", -0.19),
    "FlashInfer": ("FlashInfer", "#9aa3ad", 0.19),
}


def fastest(rows: list[dict[str, Any]], table: str, batch: int, variant: str) -> float:
    own = [row for row in rows if (row["table"], row["size"]) == (table, batch)]
    return min(row["warm_mean_us"] for row in own if row["variant"].startswith(variant))


def main() -> None:
    record = json.loads((RESULTS / "sampling.json").read_text())
    rows = record["results"]
    plt.rcParams |= {"svg.hashsalt": "", "svg.fonttype": "none", "font.size": 10}
    figure, panels = plt.subplots(
        1, len(BATCHES), figsize=(9, 3), sharey=True, layout="constrained"
    )
    for panel, batch in zip(panels, BATCHES, strict=True):
        for name, (variant, colour, offset) in SAMPLERS.items():
            times = [fastest(rows, table, batch, variant) for table in WORKLOADS]
            places = [index + offset for index in range(len(times))]
            bars = panel.barh(places, times, 0.36, color=colour, label=name)
            panel.bar_label(bars, fmt="%.0f", padding=3)
        read = fastest(rows, "read", batch, "one read")
        panel.axvline(read, color="black", linestyle=":", linewidth=1, label="XLA's row maximum")
        panel.set(title=f"batch {batch}", xlabel="µs", xmargin=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(WORKLOADS)), WORKLOADS.values())
    panels[0].invert_yaxis()
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"Drawing from 151,936 logits a row: mean device time on an {record['gpu']}")
    figure.savefig(RESULTS / "sampling.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
