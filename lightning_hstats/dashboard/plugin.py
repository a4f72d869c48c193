"""The "HStats" tab. TensorBoard imports this at each start, so the rest is imported when the tab is first opened."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBPlugin
from werkzeug.wrappers import Request

if TYPE_CHECKING:
    from lightning_hstats.dashboard.runs import Logs


class Asset(NamedTuple):
    package: str
    paths: list[str]  # of the files in it that are joined
    content_type: str


_SCRIPTS = [f"static/{name}.js" for name in ("cards", "export", "report", "index")]
ASSETS = {
    "index.js": Asset("lightning_hstats.dashboard", _SCRIPTS, "text/javascript"),
    "style.css": Asset("lightning_hstats.dashboard", ["static/style.css"], "text/css"),
    "plotly.min.js": Asset("plotly", ["package_data/plotly.min.js"], "text/javascript"),
}
_EXPORTS = {"svg": "image/svg+xml", "pdf": "application/pdf", "png": "image/png"}


def asset(name: str) -> str:
    """Read a file that the tab serves and the report embeds."""
    package = files(ASSETS[name].package)
    return "\n".join(package.joinpath(path).read_text(encoding="utf-8") for path in ASSETS[name].paths)


class HStatsPlugin(TBPlugin):  # type: ignore[misc]
    """Reads the event files itself: TensorBoard's loaders sample records, and drop those that a rollback abandons."""

    plugin_name = "hstats"

    def __init__(self, context: Any) -> None:
        self._logdir, self._logdir_spec = context.flags.logdir, context.flags.logdir_spec
        self._logs: Logs | None = None
        self._lock, self._drawing = threading.Lock(), threading.Lock()

    def is_active(self) -> bool:
        return True  # without data, the tab says how to get some

    def frontend_metadata(self) -> Any:
        return FrontendMetadata(es_module_path="/index.js", tab_name="HStats", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        routes: dict[str, Callable[[Request], Any]] = {name: partial(self._serve_asset, name) for name in ASSETS}
        routes |= {name: partial(self._serve_data, name) for name in ("runs", "page", "export")}
        return {f"/{name}": Request.application(serve) for name, serve in routes.items()}

    def _serve_asset(self, name: str, request: Request) -> Any:
        return Respond(request, asset(name), ASSETS[name].content_type, expires=3600 if name == "plotly.min.js" else 0)

    def _serve_data(self, name: str, request: Request) -> Any:
        try:
            return Respond(request, *self._answer(name, request))
        except Exception as error:  # the page shows it, and asks again
            logging.getLogger("tensorboard").exception("The HStats tab could not answer %s", request.path)
            return Respond(request, {"error": f"{type(error).__name__}: {error}"}, "application/json")

    def _answer(self, name: str, request: Request) -> tuple[str | bytes, str]:
        from lightning_hstats.dashboard import export, pages, runs
        from lightning_hstats.figures.interactive import to_json

        with self._lock:
            if self._logs is None:
                self._logs = runs.Logs({self._logdir: ""} if self._logdir else runs.parse_spec(self._logdir_spec))
        if name == "runs" or not self._logs.revision:
            self._logs.refresh()
        if name == "runs":
            return to_json(pages.index(self._logs)), "application/json"
        query, view = request.args, request.args.get("view", "overview")
        names = dict(pair.split("=", 1) for pair in query.getlist("name") if "=" in pair)
        chosen = [run.renamed(names.get(run.key)) for run in self._logs.runs if run.key in query.getlist("run")]
        if name == "page":
            return to_json(pages.page(view, chosen, query)), "application/json"
        kind = _EXPORTS[query["format"]]
        with self._drawing:  # matplotlib's settings are global
            return export.card_file(view, chosen, query), kind
