"""Random plans for jobs. A plan is a job's one argument, and says all that it is to do."""

import uuid

# The options of a map.
WAYS = [
    {},
    {},
    {"checkpoint": "auto"},
    {"concurrency": 4},
    {"shards": 2},
    {"idempotent": False},
    {"idempotent": False, "concurrency": 3},
    {"limit": {"name": "provider", "rate": "40/s", "concurrent": 4}, "concurrency": 2},
    {"reuse": "squares"},
]
# How a unit goes wrong and how often, where None is until it is mended; and a weight.
BAD_UNITS = {
    None: 45,
    ("raise", 1): 12,
    ("raise", 2): 8,
    ("raise", None): 12,
    ("poison", None): 6,
    ("put_off", 2): 5,
    ("segfault", 1): 5,
    ("segfault", None): 5,
}


def pick(random, weights):
    return random.choices([*weights], [*weights.values()])[0]


def plan_for(task, **details):
    return {"task": task, "tag": uuid.uuid4().hex[:12], **details}


def plain_squares(units, pace=0.05, task="squares"):
    return plan_for(task, items=[*range(1, units + 1)], pace=pace, options={})


def squares(random, task="squares", most_units=14):
    options = random.choice(WAYS)
    plan = plan_for(
        task,
        items=random.sample(range(1, 200), random.randint(most_units // 2, most_units)),
        pace=0.05 * options.get("concurrency", 1),
        options=dict(options),
    )
    if "reuse" in options:
        # Many names, so that each is still filling up while jobs share it.
        plan["options"]["reuse"] += f"-{random.randrange(20)}"
        plan["items"] = random.sample(range(1, 30), len(plan["items"]))
    if bad := pick(random, BAD_UNITS):
        plan["bad"] = {"item": random.choice(plan["items"]), "how": bad[0], "times": bad[1]}
        plan["options"]["on_poison"] = random.choice(["park", "park", "skip", "defer"])
    return plan


def nightly(random):
    return squares(random, "nightly", most_units=4)


def family(random):
    children = [squares(random, most_units=4) for _ in range(random.randint(2, 4))]
    return plan_for("family", children=children)


def worker_killer(random):
    return plain_squares(3) | {"bad": {"item": 2, "how": "kill_worker", "times": None}}


def long_unit(random):
    return plan_for("long_unit", seconds=random.uniform(4, 12))


def asking(random):
    return plan_for("asking")


def saving(random):
    items = random.sample(range(1, 200), 3)
    options = random.choice([{}, {"concurrency": 3}])
    plan = plan_for("saving", items=items, pace=0.1, options=options)
    if how := random.choice([None, "raise", "segfault"]):
        plan["bad"] = {"item": random.choice(items), "how": how, "times": 1}
    return plan


def too_large(random):
    return plan_for("too_large")


KINDS = {
    squares: 120,
    nightly: 8,
    family: 14,
    worker_killer: 1,
    long_unit: 6,
    asking: 18,
    saving: 20,
    too_large: 3,
}


def random_plans(random):
    """The first ones are one of each kind, so that a short run has them all."""
    for kind in KINDS:
        if kind is not worker_killer:
            yield kind(random)
    while True:
        yield pick(random, KINDS)(random)
