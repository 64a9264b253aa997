"""The module that Python imports as it starts, in each process of a program under ``numdiff run``.

A copy of it is put first on ``PYTHONPATH``. It makes the numdiff package importable, never the packages beside it, and
then gives way to the environment's own ``sitecustomize``. Until the check of Python's version, it must run on
any Python 3.
"""

import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    places = [at for at, entry in enumerate(sys.path) if os.path.abspath(entry) == here]
    sys.path[:] = [entry for at, entry in enumerate(sys.path) if at not in places]
    package = os.environ.get("NUMDIFF_RUN_PACKAGE")
    if package and sys.version_info >= (3, 10) and "numdiff" not in sys.modules:
        spec = importlib.util.spec_from_file_location("numdiff", os.path.join(package, "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules["numdiff"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["numdiff"])
        importlib.import_module("numdiff.collecting.startup").start(os.path.dirname(here))
    own = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = own
    else:
        importlib.import_module(__name__)
    # Some programs, such as Inductor, give their children a PYTHONPATH that they make from this.
    sys.path.insert(min(places, default=0), here)


if __name__ == "sitecustomize":
    _start()
