"""The scripts and style sheets of the pages."""

from pathlib import Path

from lazaretto.web.base import Handler, Problem

_ASSETS = {
    path.name: path.read_bytes() for path in (Path(__file__).parents[1] / "static").iterdir()
}


class Asset(Handler):
    """One of them, by its name."""

    def get(self, name: str) -> None:
        if name not in _ASSETS:
            raise Problem(404, f"There is no file {name}.")
        kind = "css" if name.endswith("css") else "javascript"
        self.set_header("Content-Type", f"text/{kind}; charset=utf-8")
        self.finish(_ASSETS[name])
