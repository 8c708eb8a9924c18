PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long test-oldest lint docs reference chaos chaos-transactions changes bench bench-quick

demo: .venv/ready
	$(BIN)/lazaretto demo

# Most tests wait on processes, so more of them run at once than there are cores.
# The long ones start more processes, each of which starts sooner if its bytecode is there.
test: CHOICE = -n 4 -m "not long"
test-long: CHOICE = -n 3 -m long
test test-long: .venv/ready
	$(BIN)/python -m compileall -q lazaretto tests
	$(BIN)/python -m pytest --dist worksteal $(CHOICE)

# The core crash tests, and those of plain tasks that run on each broker, on the oldest Celery that is supported.
CORE_TESTS = tests/worker/test_resume.py tests/worker/test_one_writer.py \
	tests/worker/test_deploys_and_outages.py tests/worker/test_rolling_deploys.py \
	tests/worker/test_pools.py tests/worker/monitor/test_crashes.py \
	tests/worker/supervisor/test_nothing_lost.py tests/dispatch/test_celery_features.py
test-oldest: .venv/oldest/ready
	.venv/oldest/bin/python -m pytest -n 4 --dist worksteal -m "not long" $(CORE_TESTS)
	.venv/oldest/bin/python -m pytest -n 3 --dist worksteal tests/plain_tasks -k "redis or rabbitmq"

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a site, in site/. A broken link fails the build.
docs: .venv/ready
	$(BIN)/mkdocs build --strict

# After a change to a public docstring or to a command's help.
reference: .venv/ready
	$(BIN)/python scripts/fill_reference.py

FAULTS ?= 1000
SEEDS ?= 1 2
chaos: .venv/ready
	PYTHONPATH=tests/support $(BIN)/python -m chaos --faults $(FAULTS) --seed $(SEEDS) $(OPTIONS)

chaos-transactions: .venv/ready
	PYTHONPATH=tests/support $(BIN)/python -m bank_chaos --faults $(FAULTS) $(OPTIONS)

PROGRAMS ?= 5000
changes: .venv/ready
	PYTHONPATH=tests/support $(BIN)/python -m programs 1 $(PROGRAMS)

# CI passes BENCH_SIZE=tiny, which measures nothing and shows that every benchmark still runs.
SIZE = quick
BENCH = BENCH_SIZE=$(or $(BENCH_SIZE),$(SIZE)) PYTHONPATH=tests/support $(BIN)/python
PEERS = .venv/peers/bin/python

# Rows, short jobs and saved units, in about five minutes.
bench-quick: .venv/ready .venv/peers/ready
	$(BENCH) benchmarks/rows.py
	$(BENCH) benchmarks/short_jobs.py $(PEERS)
	$(BENCH) benchmarks/units.py $(PEERS) no_op_units on_postgres
	$(BENCH) benchmarks/failures.py flaky_steps lost_worker many_skipped

bench: SIZE = full
bench: bench-quick
	$(BENCH) benchmarks/units.py $(PEERS) requests_a_unit slow_store
	$(BENCH) benchmarks/failures.py flaky_calls skipped_rows one_bad_row many_poisoned shared_limit round_trips
	$(BENCH) benchmarks/transactions.py $(PEERS)
	$(BENCH) benchmarks/forecasts.py
	$(BENCH) benchmarks/plain_tasks.py $(PEERS)
	$(BENCH) benchmarks/scale.py
	$(BENCH) benchmarks/children.py
	$(BENCH) benchmarks/supervision.py
	$(BENCH) benchmarks/quarantine.py
	$(BENCH) benchmarks/job_list.py
	$(BENCH) benchmarks/csv_resume.py
	$(BENCH) benchmarks/reuse.py
	$(BENCH) benchmarks/bill.py

.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

.venv/oldest/ready: pyproject.toml requirements-oldest.txt
	$(PYTHON) -m venv .venv/oldest
	.venv/oldest/bin/python -m pip install --quiet -r requirements-oldest.txt --editable .
	touch $@

.venv/peers/ready: benchmarks/peers.txt
	$(PYTHON) -m venv .venv/peers
	.venv/peers/bin/python -m pip install --quiet -r benchmarks/peers.txt
	touch $@
