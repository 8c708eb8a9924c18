"""Adding routes and navbar links to Flower, which has no plugin interface."""

from collections.abc import Callable
from pathlib import Path

from celery import Celery
from flower import urls
from tornado import template
from tornado.web import url

from lazaretto.operations.client import Client
from lazaretto.web import api, flower_tasks, metrics
from lazaretto.web.base import Handler, Problem
from lazaretto.web.pages import jobs as jobs_pages
from lazaretto.web.pages import quarantine as quarantine_pages
from lazaretto.web.pages import reading
from lazaretto.web.pages import reviews as reviews_pages

_TEMPLATES = Path(__file__).parent / "templates"
_ASSETS = {path.name: path.read_bytes() for path in (Path(__file__).parent / "static").iterdir()}

# What is added to Flower's own templates.
_PREFIX = """{{ ("/" + (handler.application.options.url_prefix or "").strip("/")).rstrip("/") }}"""
_TABS = """
{% for tab in ("quarantine", "jobs", "reviews") %}
<li class="nav-item">
  <a class="nav-link{% if active_tab == tab %} active{% end %}" href="PREFIX/{{ tab }}"
    {% if active_tab == tab %}aria-current="page"{% end %}>{{ tab.title() }}</a>
</li>
{% end %}
""".replace("PREFIX", _PREFIX)
_LINK_TO_JOB = """
{% set job_page = handler.job_link(task.uuid) %}
{% if job_page %}<a class="btn btn-secondary" href="{{ job_page }}">Job page</a>{% end %}
"""
_TASKS_SCRIPT = f'<script type="module" src="{_PREFIX}/lazaretto/tasks.js"></script>'


class _Asset(Handler):
    """Serves a script or a style sheet of the pages, by its name."""

    def get(self, name: str) -> None:
        if name not in _ASSETS:
            raise Problem(404, f"There is no file {name}.")
        kind = "css" if name.endswith("css") else "javascript"
        self.set_header("Content-Type", f"text/{kind}; charset=utf-8")
        self.finish(_ASSETS[name])


_ID = "([^/]+)"
_ROUTES = {
    "quarantine": ("/quarantine/?", quarantine_pages.QuarantineList),
    "entry": (f"/quarantine/{_ID}", quarantine_pages.QuarantineDetail),
    "jobs": ("/jobs/?", jobs_pages.JobList),
    "job": (f"/jobs/{_ID}", jobs_pages.JobDetail),
    "outputs": (f"/jobs/{_ID}/outputs", reading.Outputs),
    "result": (f"/jobs/{_ID}/result", reading.Result),
    "log": (f"/jobs/{_ID}/log", reading.WholeLog),
    "failures": (f"/jobs/{_ID}/failures", reading.Failures),
    "reviews": ("/reviews/?", reviews_pages.ReviewList),
    "metrics": ("/metrics", metrics.Scrape),
    "assets": (r"/lazaretto/([a-z.-]+\.(?:css|js))", _Asset),
    "api-quarantine": ("/api/lazaretto/quarantine", api.QuarantineList),
    "api-entry": (f"/api/lazaretto/quarantine/{_ID}", api.QuarantineDetail),
    "api-release": (f"/api/lazaretto/quarantine/{_ID}/([a-z]+)", api.Release),
    "api-selection": ("/api/lazaretto/selection/([a-z]+)", api.ReleaseAll),
    "api-steer-all": ("/api/lazaretto/selection/jobs/(pause|resume|cancel)", api.SteerAll),
    "api-reviews": ("/api/lazaretto/reviews", api.ReviewList),
    "api-answer": (f"/api/lazaretto/reviews/{_ID}/answer", api.Answer),
    "api-jobs": ("/api/lazaretto/jobs", api.JobList),
    "api-job": (f"/api/lazaretto/jobs/{_ID}", api.JobDetail),
    "api-log": (f"/api/lazaretto/jobs/{_ID}/log", api.JobLog),
    "api-steer": (f"/api/lazaretto/jobs/{_ID}/(pause|resume|cancel)", api.Steer),
}


class _Templates(template.Loader):
    """Loads our templates, named `lazaretto_*`, and Flower's with links to our pages added."""

    def _create_template(self, name: str) -> template.Template:
        folder = _TEMPLATES if name.startswith("lazaretto_") else Path(self.root)
        text = (folder / name).read_text("utf-8")
        if name == "navbar.html":
            text = text.replace("</ul>", _TABS + "</ul>", 1)
        elif name == "task.html":
            actions = '<div class="detail-actions">'
            text = text.replace(actions, actions + _LINK_TO_JOB, 1)
        elif name == "tasks.html":
            text += "{% block extra_scripts %}" + _TASKS_SCRIPT + "{% end %}"
        return template.Template(text, name=name, loader=self)


def install(client: Callable[[Celery], Client]) -> None:
    """Add our routes, before Flower's application is made. Only the first call counts."""
    if isinstance(urls.settings.get("template_loader"), _Templates):
        return
    urls.settings["template_loader"] = _Templates(urls.settings["template_path"])
    # As `url` objects, because a tuple loses its arguments under --url-prefix.
    urls.handlers[:0] = [
        url(pattern, handler, {"client": client}, f"lazaretto-{name}")
        for name, (pattern, handler) in (*_ROUTES.items(), *flower_tasks.ROUTES.items())
    ]
