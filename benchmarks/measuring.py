"""Comparing a small case with a large one, interleaved in one run."""

import statistics
import time


def milliseconds(work):
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def compare(title, unit, small, large, rounds):
    """`small` and `large` each take one measurement."""
    both = zip(*[(small(), large()) for _ in range(rounds)], strict=True)
    quartiles = [statistics.quantiles(samples) for samples in both]
    shown = [f"{middle:.2f} {unit} ({low:.2f} to {high:.2f})" for low, middle, high in quartiles]
    print(f"| {title} | {shown[0]} | {shown[1]} | {quartiles[1][1] / quartiles[0][1]:.2f} |")
