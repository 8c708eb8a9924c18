"""`make chaos`: jobs of every kind on several hosts, under seeded random faults.

| file | its job |
|---|---|
| `__main__.py` | starts runs, each in namespaces of its own, and adds their figures up |
| `run.py` | one run: servers, hosts, faults, and the wait for the last jobs |
| `hosts.py`, `network.py`, `relay.py` | the workers' machines, and their way to the servers |
| `faults.py`, `scenarios.py` | what is done to them, at random or in a set order |
| `without_fix.py` | takes out the fix that a scenario depends on |
| `worker.py`, `app.py`, `jobs.py`, `plans.py` | what the workers run |
| `operators.py` | the people who send jobs and act on them |
| `trace.py`, `writes.py`, `history.py` | what really happened, and the logs beside it |
| `checker.py`, `blame.py`, `oracles.py` | the promises |
| `report.py` | the figures |
"""
