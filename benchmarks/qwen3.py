"""Qwen3-0.6B's shape: agreement with transformers."""

from benchmarks import agreement
from benchmarks.support import qwen3_06b, record

if __name__ == "__main__":
    record.run("qwen3", lambda: {"agreement": agreement.measure(qwen3_06b.CONFIG)})
