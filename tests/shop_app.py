"""`-A shop_app`: the test app as a cluster has configured it."""

import json
import os

import shop

if os.environ.get("SHOP_DYING"):
    import dying  # noqa: F401

app = shop.build(**json.loads(os.environ["SHOP"])).app
app.set_current()
