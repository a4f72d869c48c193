"""Python imports this at its start. It attaches the monitors, and then imports the `sitecustomize` that it hides."""

import sys
from importlib import import_module, util
from pathlib import Path


def _attach() -> None:
    if util.find_spec("lightning_hstats") is None:  # the command runs another environment's Python
        spec = util.spec_from_file_location("lightning_hstats", Path(__file__).parents[2] / "__init__.py")
        assert spec is not None
        assert spec.loader is not None
        sys.modules[spec.name] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    import_module("lightning_hstats.checking.attach").attach()


def _import_hidden() -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    ours = sys.modules.pop(__name__)
    try:
        if util.find_spec(__name__) is not None:
            import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    try:
        _attach()
    finally:
        _import_hidden()
