"""What each job would return if it were plain Python, and nothing were ever interrupted."""

from chaos.jobs import CHUNKS


def squares(plan, skipped, supplied):
    """Both are sets of keys. An operator supplies an item's negative."""
    kept = [item for item in plan["items"] if str(item) not in skipped]
    values = [-item if str(item) in supplied else item * item for item in kept]
    return sum(place * 2 * value for place, value in enumerate(values, 1))


def saving(plan):
    return [item + len("fetch") + sum(range(CHUNKS)) + len("publish") for item in plan["items"]]


def square_as_text(key, call):
    return f"Square(value={int(key) ** 2}, price=Decimal('{key}.10'), call='{call}')"


def supplied_as_text(key, ticket):
    return f"Square(value={-int(key)}, price=Decimal('0.10'), call='{ticket}')"
