"""The jobs of docs/guides/recipes.md, on a real worker."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import recipe_app
from servers import wait_for

pytestmark = pytest.mark.long


@pytest.fixture
def recipes(cluster):
    cluster.module = recipe_app
    cluster.start_worker()
    return cluster.shop


def test_a_nightly_enrichment(cluster, recipes):
    def night(*texts):
        (path := cluster.folder / "rows.csv").write_text(
            "id,description\n" + "".join(f"{text[:3]},{text}\n" for text in texts)
        )
        (cluster.folder / "trace").write_text("")
        return recipes.enrich.delay(str(path))

    def calls():
        return [each["text"] for each in cluster.traced("classify")]

    assert night("tea", "deadly", "jam").get(60) == 3
    assert calls() == ["tea", "deadly", "deadly", "jam"]
    second = night("oil", "jams", "bad", "deadly", "tea")
    assert (second.get(60), calls()) == (4, ["oil", "jams", "bad", "bad", "bad"])
    assert "reused 2 of its outputs" in cluster.cli("show", second.id).stdout

    cluster.set("mended")
    redo = cluster.json("redo", second.id)["id"]
    assert (recipes.app.AsyncResult(redo).get(60), calls()[5:]) == (5, ["bad"])
    exported = cluster.cli("outputs", redo, "classify", "--format", "parquet").stdout_bytes
    labels = pq.read_table(pa.BufferReader(exported)).column("output").to_pylist()
    assert labels == ["OIL", "JAMS", "BAD", "DEADLY", "TEA"]


def test_a_providers_batch_api(cluster, recipes):
    job = recipes.summarize.delay(["a", "b"], 0.2)
    wait_for(lambda: len(cluster.traced("poll")) >= 3)
    cluster.set("done")
    assert job.get(60) == ["A", "B"]
    first, again = cluster.traced("create_batch")
    assert first["key"] == again["key"]


def test_a_webhook(cluster, recipes):
    job = recipes.fulfil.delay("order-7")
    event = {"reference": wait_for(lambda: cluster.traced("bill"))[0]["reference"], "cents": 500}
    recipes.on_webhook(event)
    assert job.get(60) == "order-7 shipped"
    recipes.on_webhook(event)


def test_a_long_training_run(cluster, recipes):
    weights = recipes.train.delay(5).get(60)
    assert (cluster.folder / weights).read_text() == "5"
    assert [each["n"] for each in cluster.traced("epoch")] == [1, 2, 3, 3, 4, 5]
