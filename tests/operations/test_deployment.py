"""The doctor, gc, the lone supervisor, metrics and log lines, on real parts."""

import json
import re
import urllib.request

import pytest
from cluster import LAZARETTO, ROOT
from faults import fault, hold, log_and_segfault
from prometheus_client.parser import text_string_to_metric_families
from servers import BUCKET, Server, wait_for
from shop import expected

from lazaretto.local.stack import free_port

OPS = ROOT / "ops"


def scrape(url):
    try:
        text = urllib.request.urlopen(f"{url}/metrics", timeout=30).read().decode()
    except OSError:
        return {}
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return {(s.name, *sorted(s.labels.values())): s.value for s in samples}


@pytest.mark.long
def test_a_deployment_is_watched_checked_and_cleaned_up(cluster, proxy):
    def doctor():
        found = cluster.json("doctor", expect=1)
        return {each["check"] for each in found if each["level"] != "ok" and each["advice"]}

    cluster.redis.client.config_set("maxmemory-policy", "allkeys-lru")
    assert doctor() == {"redis_eviction", "supervisor", "queues"}
    cluster.redis.client.config_set("maxmemory-policy", "noeviction")

    cluster.others.append(supervisor := Server())
    command = [*LAZARETTO, "-A", "shop_app", "supervise", "--metrics-port", port := free_port()]
    supervisor.launch(command, cluster.folder / "supervisor.log", **cluster.environment)
    worker = cluster.start_worker()
    done, parked = cluster.start(260), cluster.start(3, {2: fault(log_and_segfault)})
    cluster.parked(parked)
    cluster.wait_for_unit(2, lost := cluster.start(2, {2: fault(hold)}))
    assert doctor() == {"repeated_crashes"}
    assert f"[job={parked.id} stage=square unit=2] line 99" in worker.output

    worker.kill()
    cluster.wait_for_state(lost, "queued")
    wanted = {
        ("lazaretto_jobs", "queued"): 1,
        ("lazaretto_jobs", "quarantined"): 1,
        ("lazaretto_quarantine_depth",): 1,
        ("lazaretto_supervisors",): 1,
        ("lazaretto_failures_total", "shop.squares", "signal"): 3,
        ("lazaretto_jobs_ended_total", "shop.squares", "succeeded"): 1,
    }
    for url in (f"http://127.0.0.1:{port}", cluster.start_flower()):
        wait_for(lambda url=url: wanted.items() <= scrape(url).items())
        found = scrape(url)
        assert 261 <= found["lazaretto_units_done_total", "shop.squares"] <= 263
        assert found["lazaretto_checkpoint_seconds_count", "shop.squares"] >= 262
    used = re.findall(
        r"lazaretto_[a-z_]+", (OPS / "alerts.yml").read_text() + (OPS / "grafana.json").read_text()
    )

    assert cluster.json("gc", "--older-than", "1h")["deleted"] == []
    assert cluster.json("gc", "--older-than", "0s")["deleted"] == [done.id]
    cluster.shop.app.send_task("shop.squares", (260,), task_id=done.id)
    cluster.set("go")
    cluster.start_worker(LAZARETTO_RETENTION="1s")
    assert lost.get(60) == expected(2)
    wait_for(lambda: [job.id for job in cluster.lz.jobs.list()] == [parked.id])
    assert len(cluster.units(done)) == 260
    wait_for(lambda: {*used} <= {name for name, *_ in scrape(url)})

    allowed = json.loads((OPS / "iam-policy.json").read_text())["Statement"]
    assert {action for each in allowed for action in each["Action"]} == {
        *map(action_of, proxy.requests)
    }


def action_of(request):
    """What AWS would ask to be allowed for a request that the code has made."""
    method, path = request
    if setting := re.fullmatch(rf"/{BUCKET}\?(versioning|lifecycle|object-lock)", path):
        return {
            "versioning": "s3:GetBucketVersioning",
            "lifecycle": "s3:GetLifecycleConfiguration",
            "object-lock": "s3:GetBucketObjectLockConfiguration",
        }[setting[1]]
    assert re.match(rf"/{BUCKET}(/\w+/|\?delete$|\?list-type=2&prefix=\w+%2F)", path), path
    if "?" in path:
        return {"GET": "s3:ListBucket", "POST": "s3:DeleteObject"}[method]
    return {"GET": "s3:GetObject", "PUT": "s3:PutObject", "DELETE": "s3:DeleteObject"}[method]


@pytest.mark.long
def test_doctor_hears_of_a_supervisor_that_is_alive_but_keeps_failing(cluster, proxy):
    cluster.start_worker().ready()
    wait_for(lambda: not cluster.doctor())
    denial = (403, "AccessDenied", "not the bell")
    proxy.fault = lambda method, path: denial if "inbox-bell" in path else None
    assert "not the bell" in wait_for(lambda: cluster.doctor().get("supervisor"))["detail"]
    proxy.fault = lambda method, path: None
    wait_for(lambda: not cluster.doctor())
