import pytest

from numdiff.measure import compiled, dispatch


@pytest.fixture
def kernels():
    """Both CPU kernels, compiled if the cache lacks them."""
    found = {careful: compiled.kernel(careful=careful) for careful in (False, True)}
    assert all(found.values())
    return found


@pytest.fixture
def eager(kernels, monkeypatch):
    """Even the smallest job goes to a CPU kernel."""
    monkeypatch.setattr(dispatch, "SMALLEST_CALL", 0)
    monkeypatch.setattr(dispatch, "REPAYS_LOADING", 0)
