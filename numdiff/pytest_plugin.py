"""The ``numdiff`` fixture. pytest loads this in every run, so all else is imported when a test asks for it."""

from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from numdiff.api.baselines import Baselines

_WRITTEN = "numdiff_written"


def pytest_addoption(parser: "pytest.Parser") -> None:
    parser.getgroup("numdiff").addoption(
        "--numdiff-update",
        action="store_true",
        help="Write the baselines of numdiff.check, in place of checking.",
    )
    parser.addini("numdiff_baselines", "The folder of baselines, beside each test file.", default="baselines")


@pytest.fixture
def numdiff(request: "pytest.FixtureRequest") -> "Baselines":
    """``numdiff.check(name, value)`` holds nested tensors to a stored baseline."""
    from numdiff.api.baselines import Baselines, folder_name

    config, node = request.config, request.node
    classes = [each.name for each in node.listchain() if isinstance(each, pytest.Class)]
    file = Path(getattr(node, "path", None) or node.fspath)  # pytest 6 has only the second.
    home = file.parent / config.getini("numdiff_baselines")
    folder = home.joinpath(*map(folder_name, (file.stem, ".".join([*classes, node.name]))))
    return Baselines(
        folder,
        update=config.getoption("numdiff_update"),
        # User properties travel from xdist's workers.
        written=lambda path: node.user_properties.append((_WRITTEN, str(path))),
    )


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter", config: "pytest.Config") -> None:
    if config.getoption("numdiff_update"):
        from numdiff.text import counted

        reports = [report for reports in terminalreporter.stats.values() for report in reports]
        properties = [each for report in reports for each in getattr(report, "user_properties", ())]
        count = len({value for name, value in properties if name == _WRITTEN})
        terminalreporter.write_line(f"numdiff: wrote {counted(count, 'baseline')}")
