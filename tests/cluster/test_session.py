"""What is asked of Ray. No cluster is started."""

from unittest import mock

import pytest

ray = pytest.importorskip("ray")

from ray._private import services, worker  # noqa: E402

from numdiff.cluster import session  # noqa: E402


@pytest.mark.parametrize(("losses", "attempts"), [(0, 1), (3, 4), (9, 4)])
def test_numdiff_counts_the_attempts_and_ray_adds_none(monkeypatch, losses, attempts):
    lost = ray.exceptions.OutOfMemoryError("killed")
    monkeypatch.setattr(session, "capacity", lambda needs: 1)
    monkeypatch.setattr(ray, "remote", mock.Mock())
    monkeypatch.setattr(ray, "wait", lambda tasks, **options: (tasks[:1], tasks[1:]))
    monkeypatch.setattr(ray, "get", mock.Mock(side_effect=[*[lost] * losses, "result"]))
    task = session.as_task(len, {"CPU": 1})
    results = list(session.spread(["case"], lambda item, _: task.remote(item), {"CPU": 1}))
    assert results == [("case", "result" if losses < 4 else lost)]
    assert task.remote.call_count == attempts
    assert ray.remote.call_args.kwargs["max_retries"] == 0


def test_a_ray_that_was_imported_earlier_stays_on_loopback_and_uploads_nothing_under_uv(monkeypatch):
    uv_runtime_env_hook = pytest.importorskip("ray._private.runtime_env.uv_runtime_env_hook")
    seen = []

    def init(runtime_env, **options):
        seen.extend(
            [services.get_node_ip_address(), set(worker._maybe_modify_runtime_env(runtime_env, True))]
        )

    monkeypatch.delenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", raising=False)
    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run", "numdiff"])
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda address: "an outward address")
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    with session.connected("local"):
        assert seen == ["127.0.0.1", {"py_modules", "excludes"}]
