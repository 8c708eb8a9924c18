"""Adding routes and navbar links to Flower, which has no plugin interface."""

from collections.abc import Callable
from pathlib import Path

from celery import Celery
from flower import urls
from tornado import template
from tornado.web import url

from lazaretto.operations.client import Client
from lazaretto.web import flower_tasks, metrics
from lazaretto.web.api import jobs as jobs_api
from lazaretto.web.api import quarantine as quarantine_api
from lazaretto.web.api import reviews as reviews_api
from lazaretto.web.pages import assets, reading
from lazaretto.web.pages import jobs as jobs_pages
from lazaretto.web.pages import quarantine as quarantine_pages
from lazaretto.web.pages import reviews as reviews_pages

_TEMPLATES = Path(__file__).parent / "templates"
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
    "asset": (r"/lazaretto/(lazaretto\.(?:css|js))", assets.Asset),
    "assets": (r"/lazaretto/([a-z.-]+\.(?:css|js))", assets.Asset),
    "api-quarantine": ("/api/lazaretto/quarantine", quarantine_api.QuarantineList),
    "api-entry": (f"/api/lazaretto/quarantine/{_ID}", quarantine_api.QuarantineDetail),
    "api-release": (f"/api/lazaretto/quarantine/{_ID}/([a-z]+)", quarantine_api.Release),
    "api-selection": ("/api/lazaretto/selection/([a-z]+)", quarantine_api.Selection),
    "api-steer-all": ("/api/lazaretto/selection/jobs/(pause|resume|cancel)", jobs_api.SteerAll),
    "api-reviews": ("/api/lazaretto/reviews", reviews_api.ReviewList),
    "api-answer": (f"/api/lazaretto/reviews/{_ID}/answer", reviews_api.Answer),
    "api-jobs": ("/api/lazaretto/jobs", jobs_api.JobList),
    "api-job": (f"/api/lazaretto/jobs/{_ID}", jobs_api.JobDetail),
    "api-log": (f"/api/lazaretto/jobs/{_ID}/log", jobs_api.JobLog),
    "api-steer": (f"/api/lazaretto/jobs/{_ID}/(pause|resume|cancel)", jobs_api.Steer),
}


class _Templates(template.Loader):
    """Flower's own, with links to our pages, and ours as `lazaretto_*`."""

    def _create_template(self, name: str) -> template.Template:
        folder = _TEMPLATES if name.startswith("lazaretto_") else Path(self.root)
        text = (folder / name).read_text("utf-8")
        if name == "navbar.html":
            text = text.replace("</ul>", '{% include "lazaretto_links.html" %}</ul>', 1)
        elif name == "task.html":
            actions = '<div class="detail-actions">'
            text = text.replace(actions, actions + '{% include "lazaretto_task_link.html" %}', 1)
        elif name == "tasks.html":
            text += '{% block extra_scripts %}{% include "lazaretto_task_scripts.html" %}{% end %}'
        return template.Template(text, name=name, loader=self)


def install(client: Callable[[Celery], Client]) -> None:
    """Must run before Flower's application is made. The first call is the one that counts."""
    if isinstance(urls.settings.get("template_loader"), _Templates):
        return
    urls.settings["template_loader"] = _Templates(urls.settings["template_path"])
    # As `url` objects, because a tuple loses its arguments under --url-prefix.
    urls.handlers[:0] = [
        url(pattern, handler, {"client": client}, f"lazaretto-{name}")
        for name, (pattern, handler) in (*_ROUTES.items(), *flower_tasks.ROUTES.items())
    ]
