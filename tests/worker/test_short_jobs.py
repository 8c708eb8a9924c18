"""What a job of one step asks of the store and of Redis."""

from round_trips import counting_round_trips
from servers import wait_for


def test_a_short_job_makes_ten_requests_and_fourteen_round_trips_at_most(cluster, proxy):
    cluster.given["lease_seconds"] = 10
    counts = []
    with counting_round_trips(cluster) as trips:
        cluster.start_settled_worker()
        # The first connects and loads scripts, and a supervisor may happen to look at another.
        for number in range(5):
            job = cluster.shop.one_step.delay(number)
            wait_for(lambda job=job: job.id in cluster.dispatcher.index.recent_ids())
            counts.append((sum(job.id in path for _, path in proxy.requests), trips.of_job(job.id)))
            assert job.get(60) == number
    requests, round_trips = map(min, zip(*counts, strict=True))
    assert requests <= 10
    assert round_trips <= 14
