"""What all benchmarks use: their size, their rows, and timing."""

import os
import statistics
import time


def sized(full, quick, tiny):
    """Choose by `BENCH_SIZE`. Figures at the tiny size mean nothing: it shows that all runs."""
    return {"full": full, "quick": quick, "tiny": tiny}[os.environ.get("BENCH_SIZE", "full")]


def scaled(count):
    return sized(count, count // 2, max(count // 100, 8))


def customer(number):
    return {
        "id": number,
        "name": f"customer {number * 7919 % 100_003}",
        "city": ("Oslo", "Lima", "Pune", "Graz")[number % 4],
        "score": number * 31 % 997,
        "plan": "pro" if number % 3 else "free",
    }


def milliseconds(work):
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def compare(title, unit, small, large, rounds):
    """`small` and `large` each take one measurement."""
    both = zip(*[(small(), large()) for _ in range(sized(rounds, rounds, 2))], strict=True)
    quartiles = [statistics.quantiles(samples) for samples in both]
    shown = [f"{middle:.2f} {unit} ({low:.2f} to {high:.2f})" for low, middle, high in quartiles]
    print(f"| {title} | {shown[0]} | {shown[1]} | {quartiles[1][1] / quartiles[0][1]:.2f} |")
