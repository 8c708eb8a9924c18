"""How often a pilot's range holds the true cost, and its upper end over its lower."""

from statistics import mean, median

from measuring import sized
from skewed import COSTS, EXTREME_COSTS, trials

SIZES = 20, 100, 300

if __name__ == "__main__":
    print("| costs |", *(f"a pilot of {size} |" for size in SIZES))
    for name, cost in (COSTS | EXTREME_COSTS).items():
        found = (zip(*trials(cost, n, sized(1000, 200, 5), seed=2027), strict=True) for n in SIZES)
        print(f"| {name} |", *(f"{mean(held):.0%} ({median(wide):.1f}) |" for held, wide in found))
