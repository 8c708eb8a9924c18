"""The manual's recipes as an app. Its clients add to the trace, and kill their caller."""

from types import ModuleType, SimpleNamespace

from celery import Celery
from faults import fault, folder, is_set, misbehave, sigkill, trace
from manual import ROOT, blocks

from lazaretto import Lazaretto

RECIPES = ROOT / "docs/guides/recipes.md"


def die_once():
    misbehave(fault(sigkill, times=1))


class Provider:
    def classify(self, text):
        trace("classify", text=text)
        if text == "deadly":
            die_once()
        if text == "bad" and not is_set("mended"):
            raise ValueError(text)
        return text.upper()

    def create_batch(self, prompts, idempotency_key):
        trace("create_batch", key=idempotency_key)
        (folder() / "batch").write_text("\n".join(prompts))
        die_once()
        return "batch-1"

    def batch_status(self, batch):
        trace("poll")
        return "done" if is_set("done") else "running"

    def batch_results(self, batch):
        return (folder() / "batch").read_text().upper().split()

    def request_payment(self, order, reference, idempotency_key):
        trace("bill", reference=reference)
        die_once()

    def ship(self, order):
        return f"{order} shipped"


class Trainer:
    def load(self, weights):
        return [int((folder() / weights).read_text()) if weights else 0]

    def train_one_epoch(self, model):
        model[0] += 1
        trace("epoch", n=model[0])

    def store(self, model, name):
        (folder() / name).write_text(str(model[0]))
        if model[0] == 3:
            die_once()
        return name


def build(broker, redis_url, conf=(), **settings):
    app = Celery("recipes", broker=broker, backend=redis_url, set_as_current=False)
    recipes = ModuleType("recipes")
    recipes.lz = Lazaretto(app, **settings)
    recipes.provider = Provider()
    recipes.trainer = Trainer()
    for language, _, code in blocks(RECIPES):
        if language == "python":
            exec(compile(code, RECIPES, "exec"), vars(recipes))
    return SimpleNamespace(app=app, **vars(recipes))
