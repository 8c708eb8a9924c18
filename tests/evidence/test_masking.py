"""Evidence is small, and holds no secret."""

import json
import re
from functools import partial

import pytest
from inline import Bench, poisoned, throw
from reading import command

from lazaretto import current_unit, sources
from lazaretto.evidence.masking import Masker, could_be_masked


@pytest.mark.parametrize(
    "text",
    [
        "postgres://ann:s3cr3t@db/shop",
        "redis://:s3cr3t@db",
        "https://s3cr3t@example.org/repo",
        "mysql://ann:p@s3cr3t@db/shop",
        "GET /x?page=1&api_key=s3cr3t&b=2",
        "https://bucket/x?X-Amz-Signature=s3cr3t",
        "{'Password': 's3cr3t and more'}",
        '{"access_token":"s3cr3t"}',
        "Authorization: Bearer s3cr3t-0123456789",
        "Client(aws_secret_access_key='s3cr3t')",
        "Authorization: Token s3cr3t",
        'authorization: Digest username="ann", response="s3cr3t"',
        "Proxy-Authorization: AWS4-HMAC-SHA256 Credential=a, Signature=s3cr3t",
        "sent bearer s3cr3t to it",
        "sent Token s3cr3t0123456789 to it",
        "Cookie: theme=dark; sid=s3cr3t",
        "[(b'authorization', b'Token s3cr3t')]",
        "https://maps/x?key=s3cr3t",
        "https://blob/x?sv=1&sig=s3cr3t%3D",
        "Command '['psql', '--password', 's3cr3t']' returned non-zero exit status 1.",
        "tool --api-key s3cr3t -v",
        "curl -u ann:s3cr3t https://x",
        "mysql -h db -ps3cr3t",
        "postgres://ann:a/s3cr3t@db/shop",
        "https://ann:s3cr3t/b#c@example.org/repo",
        "amqp://ann:123/s3cr3t@db",
        "smtp://ann@example.org:s3cr3t@mail",
        "Server=db;Password=s3cr3t;AccountKey=s3cr3t==",
        "<wsse:Password>s3cr3t</wsse:Password>",
        "API key: s3cr3t",
        "Invalid API key provided: s3cr3t",
        "next=%2Fx%3Faccess_token%3Ds3cr3t",
        "jdbc:oracle:thin:scott/s3cr3t@db",
        "ann:s3cr3t@tcp(db:3306)/shop",
        "['redis-cli', '-a', 's3cr3t']",
        "auth=('ann', 's3cr3t')",
        '{"password": "a \\" s3cr3t"}',
        '{"password": "cut off s3cr3t',
        '"{\\"password\\": \\"a s3cr3t\\"}"',
        "-----BEGIN RSA PRIVATE KEY-----\nMII\ns3cr3t\n-----END RSA PRIVATE KEY-----",
        "https://hooks.slack.com/services/T0/B0/s3cr3t",
        *(
            f"bad {start}s3cr3t{'A' * 30}"
            for start in ("github_pat_", "glpat-", "AIza", "hf_", "sk_live_")
        ),
        "x" * 480 + " https://ann:s3cr3t" + "t" * 100 + "@db",
    ],
)
def test_secrets_in_text_are_masked(text):
    assert "s3cr3t" not in Masker().text(text)


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=100",
        "key=photos/1.png",
        "https://a.org/@ann/x",
        "http://a.org:8080/users?email=ann@b.org",
        "token_count: 12",
        "{'token_type': 'word', 'password_length': 9, 'secretary': 'Ann', 'usd_per_token': 0.1}",
        "columns ['user', 'password', 'email']",
        "password reset: failed",
        '{"has_password": true, "account_key": 17}',
        "Unexpected token: '}'",
        "sk-learn-pipeline-version-two failed",
        "Basic information on the bearer of this token",
        "the bearer token has expired",
    ],
)
def test_other_text_is_left_alone(text):
    assert Masker().text(text) == text


def test_fields_are_masked_by_their_names_and_wherever_they_are_repeated():
    plain = {"token_count": 12, "classname": "x", "tokens": ["a"], "cookie_policy": "strict"}
    secret = {"API Key": "abcdef", "dbPassword": "hunter22", "customerSSN": 78051120}
    shown = Masker(["ssn"]).preview(
        {"note": "use hunter22", "run": ["--token", "x"]} | plain | secret
    )
    assert shown == {"note": "use ***", "run": ["--token", "***"]} | plain | dict.fromkeys(
        secret, "***"
    )


def everything_shown(bench, client):
    bench.client = client
    commands = [["jobs"], ["show", "job"], ["log", "job"], ["failures", "job"]]
    commands += [["quarantine", "list"], ["quarantine", "show", "job"]]
    done = [command(bench, *each, *flag) for each in commands for flag in ([], ["--json"])]
    assert not any(each.exit_code for each in done)
    return [each.stdout for each in done]


def stored_evidence(bench):
    records = bench.log().reader.flat_records()
    return str([each for each in records if each["kind"] != "created"])


def log_in(user, password):
    raise ValueError(f"{user} cannot log in with {password!r}")


@pytest.mark.parametrize(
    "body",
    [
        lambda job: job.step("s", log_in, "ann", "hun\\ter22"),
        lambda job: job.step("s", log_in, "ann", "hun\\ter22", idempotent=False),
        lambda job: job.map("s", partial(log_in, "ann"), ["hun\\ter22"]),
        lambda job: job.map("s", partial(log_in, password="hun\\ter22"), ["ann"]),
        lambda job: job.step("s", lambda: current_unit().step("in", log_in, "ann", "hun\\ter22")),
    ],
)
def test_an_argument_is_masked_by_the_name_of_its_parameter(lz, body):
    bench = Bench(lz, body)
    assert "ann cannot log in with '***'" in bench.parked().detail
    bench.queue.skip("job")
    kept = [
        (each.get("evidence", {}) | {"stack": ""}, each.get("input")) for each in bench.records()
    ]
    assert "ter22" not in str(kept)


@pytest.mark.parametrize("redact", [["ssn"], lambda text: text.replace("078-05", "?")])
def test_what_is_shown_of_a_job_does_not_depend_on_having_its_code(lz, redact):
    @lz.job(redact=redact)
    def enrol(job, user, password, ssn, *, extra):
        job.step("look up", lambda: {"ssn": ssn})
        job.step("enrol", lambda: throw(ValueError(f"{user}, {password}, {ssn}, {extra}")))

    bench = Bench(lz, None, task=enrol.name)
    bench.store.delete(bench.log().reader.slot(1))
    call = ["Ann", "hunter22", "078-05-1120"], {"extra": {"api_key": "swordfish"}}
    bench.catalog.create(enrol._describe(*call, "job", {}), "test")
    bench.parked()
    with_code = everything_shown(bench, bench.client)
    without = everything_shown(bench, bench.client_without_code)
    assert not re.search("hunter22|078-05|swordfish", str(with_code + without))
    # The second output of each pair is JSON, in which only a stage's seconds go on.
    assert [each for each in with_code if "seconds" not in each] == [
        each for each in without if "seconds" not in each
    ]
    assert "Ann" in without[2]


@pytest.mark.parametrize("redact", [[], ["pin"]])
@pytest.mark.parametrize(
    "row",
    [
        "ann,Ann,hunter22,Bern,x",
        "ann,Lee, Ann,hunter22,Bern",
        "ann,hunter22,Bern",
        'ann,"A,hunter22,B',
        "ann,\xe9,hunter22,Bern",
    ],
)
def test_the_secret_column_of_a_malformed_row_is_masked(lz, write, row, redact):
    name = redact[0] if redact else "Password"
    path = write(f"user,name,{name},city\nbob,Bob,x,Rome\n{row}\n".encode("cp1252"))
    bench = Bench(lz, lambda job: len(job.map("m", len, sources.csv(path))), redact=redact)
    assert "ine 3" in bench.parked().detail
    assert "hunter22" not in stored_evidence(bench)


def test_a_secret_stays_one_in_a_child_that_names_it_otherwise(lz):
    @lz.job
    def child(job, x):
        raise ValueError(f"bad {x}")

    @lz.job
    def parent(job, password):
        job.delegate("c", child, password)

    bench = Bench(lz, None, task=parent.name)
    bench.store.delete(bench.log().reader.slot(1))
    bench.catalog.create(parent._describe(["hunter22"], {}, "job", {}), "test")
    assert bench.run().quarantine[0].detail == "ValueError: bad ***"
    assert "hunter22" not in str(everything_shown(bench, bench.client_without_code))


def test_the_events_from_which_flower_shows_arguments_are_masked(cluster):
    job = cluster.shop.priced.delay("in.csv", "hunter22")
    cluster.dispatcher.send(cluster.dispatcher.catalog.view(job.id))
    headers = [json.loads(each)["headers"] for each in cluster.redis.client.lrange("celery", 0, -1)]
    assert [each["argsrepr"] for each in headers] == ["('in.csv', '***')"] * 2


def test_a_source_is_still_its_own_if_other_rules_have_masked_its_name():
    now = "sql SELECT * FROM t WHERE token_count = 5 [a]"
    assert could_be_masked("sql SELECT * FROM t WHERE token_count = *** [a]", now)
    assert could_be_masked("csv https://x/a?sig=1", "csv https://x/a?sig=1")
    assert not could_be_masked("sql SELECT * FROM u WHERE token_count = *** [a]", now)


def test_redact_can_be_a_function():
    masker = Masker(lambda text: text.replace("Ann", "?"))
    assert masker.preview({"name": ["Ann"]}) == {"name": ["?"]}
    assert "Ann" not in Masker(lambda text: 1 / 0).text("Ann")


class Hostile:
    def __repr__(self):
        raise RuntimeError


def cyclic():
    items = []
    items.extend([items] * 1000)
    return items


@pytest.mark.parametrize(
    "value",
    [cyclic(), Hostile(), ["\0" * 10**5] * 1000, b"x" * 10**7, 10**5000, {"\udcff": float("nan")}],
    ids=type,
)
def test_a_preview_of_anything_is_small_json(value):
    assert len(json.dumps(Masker().preview(value), allow_nan=False).encode()) < 40_000


def test_credentials_in_a_key_are_not_shown(lz):
    url = "https://ann:hunter22@example.org"
    assert (
        "hunter22"
        not in Bench(lz, lambda j: j.map("m", poisoned, [url], key=str)).parked().diagnosis
    )


def test_secrets_never_reach_the_log_and_evidence_is_small(shared):
    entry = shared.parked(job := shared.shop.secrets.delay())
    log = json.dumps(shared.records(job), default=str)
    assert not [secret for secret in ("hunter22", "078-05-1120", "swordfish") if secret in log]
    assert entry.failures[0].logs[-1] == "WARNING trying *** for ***"
    assert len(log) < 10_000
    assert (entry.input["name"], entry.failures[0].version) == ("Ann", "v7")
