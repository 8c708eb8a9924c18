"""Redis in its other forms, and SQS."""

import ssl
import sys
from types import SimpleNamespace

import pytest
import redis
import requests
from celery import Celery
from faults import fault, hold, segfault
from servers import Moto, Redis, Sentinel, make_certificate, wait_for
from shop import expected

from lazaretto import Lazaretto, LazarettoError
from lazaretto.local.stack import free_port


class Rotating(redis.CredentialProvider):
    def get_credentials(self):
        return "ann", "from-the-vault"


def cache_of(tmp_path, broker, conf=(), **settings):
    app = Celery(broker=broker, set_as_current=False)
    app.conf.update(dict(conf))
    return app, Lazaretto(app, store=tmp_path.as_uri(), **settings)._wiring.dispatcher.cache


def test_a_broker_url_leads_us_to_the_server_and_database_that_kombu_uses(tmp_path, monkeypatch):
    (key, cert), tls = make_certificate(tmp_path, "DNS:elsewhere.test"), free_port()
    secure = ["--tls-port", tls, "--tls-cert-file", cert, "--tls-key-file", key]
    socket = f"/tmp/lazaretto-test-{tls}.sock"  # a path in tmp_path would be too long
    server = Redis(tmp_path, *secure, "--tls-auth-clients", "no", "--unixsocket", socket)
    provider = "credential_provider=test_provider:Rotating"
    monkeypatch.setitem(sys.modules, "test_provider", SimpleNamespace(Rotating=Rotating))
    server.client.execute_command("ACL SETUSER ann on >from-the-vault >p@ss ~* &* +@all")
    cases = [
        (f"rediss://127.0.0.1:{tls}/1", {}),
        (f"rediss://127.0.0.1:{tls}/2?ssl_cert_reqs=CERT_NONE", {}),
        (f"redis://127.0.0.1:{tls}/3", {"broker_use_ssl": {"ssl_cert_reqs": ssl.CERT_NONE}}),
        (f"redis://127.0.0.1:{server.port}/4?{provider}", {}),
        (f"redis://ann:p%40ss@127.0.0.1:{server.port}/5?login_method=PLAIN", {}),
        (f"redis://127.0.0.1:{server.port}//", {}),
        (f"redis+socket://{socket}?virtual_host=6", {}),
    ]
    try:
        for url, conf in cases:
            app, cache = cache_of(tmp_path, url, conf)
            with app.connection_for_write() as connection, cache.redis() as ours:
                seen = [each.client_info() for each in (connection.default_channel.client, ours)]
            theirs, ours = ({n: each[n] for n in ("laddr", "db", "user")} for each in seen)
            assert ours == theirs, url
        url = f"redis://127.0.0.1:{server.port}/7?{provider}"
        with cache_of(tmp_path, "amqp://127.0.0.1:1", redis_url=url)[1].redis() as client:
            assert (client.client_info()["user"], client.client_info()["db"]) == ("ann", 7)
        # A server of its own for leases is still verified, unless its URL says otherwise.
        with pytest.raises(LazarettoError, match=r"verify failed: self.signed certificate"):
            cache_of(tmp_path, "amqp://127.0.0.1:1", redis_url=cases[0][0])[1].ping()
        trusted = f"{cases[0][0]}?ssl_cert_reqs=required&ssl_ca_certs={cert}"
        for broker, own in ((trusted, None), ("amqp://127.0.0.1:1", trusted)):
            with pytest.raises(LazarettoError, match=r"mismatch.*127\.0\.0\.1"):
                cache_of(tmp_path, broker, redis_url=own)[1].ping()
            option = "&ssl_check_hostname=false"
            given = (broker, own + option) if own else (broker + option, None)
            cache_of(tmp_path, given[0], redis_url=given[1])[1].ping()
    finally:
        server.process.terminate()
        server.process.wait()


@pytest.mark.parametrize(
    ("broker", "why"),
    [
        ("sentinel://127.0.0.1:1", "name of its master"),
        ("redis://127.0.0.1:1;redis://127.0.0.1:2", "Set LAZARETTO_REDIS_URL"),
        ("redis://127.0.0.1:1/jobs", "must be a number"),
    ],
)
def test_a_broker_that_cannot_hold_leases_is_refused_with_the_reason(tmp_path, broker, why):
    with pytest.raises(LazarettoError, match=why):
        cache_of(tmp_path, broker)[1].ping()


@pytest.mark.long
def test_jobs_go_on_through_a_sentinel_failover(cluster):
    replica = Redis(cluster.folder / "replica", "--replicaof", "127.0.0.1", cluster.redis.port)
    cluster.others.append(replica)
    wait_for(lambda: replica.client.info("replication")["master_link_status"] == "up")
    cluster.others.append(sentinel := Sentinel(cluster.redis))
    wait_for(sentinel.replicas)
    url, named = f"sentinel://127.0.0.1:1/0;{sentinel.url}", {"master_name": "main"}
    conf = {"broker_transport_options": named, "result_backend_transport_options": named}
    cluster.given |= {"broker": url, "redis_url": url, "conf": conf}
    worker = cluster.start_worker(slots=2)
    running = cluster.start(4, {2: fault(hold), 3: fault(segfault, times=1)})
    cluster.wait_for_unit(2)
    waiting = cluster.shop.squares.apply_async((2,), countdown=8)

    cluster.redis.kill()
    wait_for(lambda: replica.client.info("replication")["role"] == "master")
    cluster.set("go")
    for job in (running, waiting):
        wait_for(lambda job=job: cluster.records(job, "delivered"), 120)
    assert (running.get(60), waiting.get(60)) == (expected(4), expected(2))
    assert cluster.units(running) == [1, 2, 3, 3, 4]
    assert not cluster.records(running, "released")
    assert cluster.shop.callback.delay("up", name="plain").get(60) == "up"
    assert worker.alive


def cluster_node(cluster, name):
    node = Redis(cluster.folder / name, "--cluster-enabled", "yes", "--cluster-port", free_port())
    cluster.others.append(node)
    return node


@pytest.mark.long
@pytest.mark.parametrize("shards", [1, 2])
def test_a_cluster_mode_endpoint_runs_jobs(cluster, shards):
    nodes = [cluster_node(cluster, f"node{number}") for number in range(shards)]
    first, last = nodes[0].client, nodes[-1].client
    # With two, the endpoint has Celery's slot and no other.
    celerys = first.execute_command("CLUSTER KEYSLOT", "{celery}")
    first.execute_command("CLUSTER ADDSLOTS", celerys)
    last.execute_command("CLUSTER ADDSLOTSRANGE", 0, celerys - 1, celerys + 1, 16383)
    first.execute_command("CLUSTER MEET", "127.0.0.1", nodes[-1].port, nodes[-1].options[-1])
    for node in nodes:
        wait_for(lambda node=node: node.client.cluster("INFO")["cluster_state"] == "ok")
    tag = {"global_keyprefix": "{celery}"}
    conf = {"broker_transport_options": tag, "result_backend_transport_options": tag}
    cluster.given |= {"broker": nodes[0].url, "redis_url": nodes[0].url, "conf": conf}

    worker = cluster.start_worker()
    assert cluster.shop.callback.delay("up", name="plain").get(60) == "up"
    limit = {"name": "api", "rate": "100/s"}
    job = cluster.start(5, {2: fault(hold), 4: fault(segfault)}, limit=limit)
    cluster.wait_for_unit(2)
    worker.kill()
    cluster.set("go")
    cluster.start_worker()
    cluster.parked(job)
    wait_for(lambda: [each.unit for each in cluster.lz.quarantine.list()] == [4])
    assert cluster.doctor().keys() == {"repeated_crashes"}
    cluster.lz.quarantine.skip(job.id)
    assert job.get(60) == expected(5, without=[4])
    assert last.keys("{lazaretto:*")


@pytest.mark.long
def test_sqs_can_be_the_broker_with_redis_for_leases(cluster):
    cluster.others.append(moto := Moto(cluster.folder))
    conf = {
        "broker_transport_options": {"is_secure": False, "wait_time_seconds": 1},
        "lazaretto_redis_url": cluster.redis.url,
    }
    cluster.given |= {"broker": moto.url.replace("http://", "sqs://key:secret@"), "conf": conf}
    worker = cluster.start_worker()
    assert cluster.shop.callback.delay("up", name="plain").get(60) == "up"
    link = cluster.shop.callback.s(name="link")
    faults = {2: fault(hold, times=1), 4: fault(segfault)}
    job = cluster.shop.squares.apply_async((6, faults), link=link)
    cluster.wait_for_unit(2)
    worker.kill()
    cluster.start_worker()
    cluster.parked(job)
    assert cluster.doctor().keys() == {"repeated_crashes"}
    flower = cluster.start_flower("--basic-auth=a:b")
    listed = requests.get(f"{flower}/api/lazaretto/quarantine", auth=("a", "b"), timeout=30)
    assert job.id in listed.text
    cluster.lz.quarantine.skip(job.id)
    assert job.get(60) == expected(6, without=[4])
    wait_for(lambda: "link" in cluster.callbacks())
    assert (cluster.units(), cluster.callbacks()) == (
        [1, 2, 2, 3, 4, 4, 4, 5, 6],
        ["link", "plain"],
    )


def test_a_database_backend_that_is_down_is_an_outage_and_no_traceback(cluster):
    cluster.given["redis_url"] = "db+postgresql+psycopg://nobody@127.0.0.1:1/results"
    assert "unreachable" in cluster.doctor()["result_backend"]["detail"]
    job_id = cluster.json("enqueue", "shop.squares", 1)["id"]
    cluster.cli("cancel", job_id, "--yes")
    assert cluster.lz.jobs.show(job_id).state == "cancelled"
