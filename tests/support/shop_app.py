"""`-A shop_app`: the test app as a cluster has configured it."""

import importlib
import json
import os

if os.environ.get("SHOP_DYING"):
    import dying  # noqa: F401

module = importlib.import_module(os.environ["SHOP_MODULE"])
app = module.build(**json.loads(os.environ["SHOP"])).app
app.set_current()
