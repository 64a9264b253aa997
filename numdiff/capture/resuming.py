"""``--resume``: making sure that a capture goes on as it began, and finding what is left."""

from dataclasses import fields

from numdiff.capture.replaying import request_of, slot
from numdiff.capture.request import Plan, Request
from numdiff.errors import NumdiffError
from numdiff.snapshot.manifest import Case
from numdiff.snapshot.reading import Snapshot
from numdiff.snapshot.sealing import is_intact
from numdiff.snapshot.settings import flattened, value_text

_OPTIONS = {"targets": "the kernels", "backends": "--backend", "axes": "--set", "inherited_axes": "--set"}


def finished_cases(
    earlier: Snapshot, request: Request, plan: Plan, shard: list[int] | None = None
) -> list[Case]:
    """The earlier attempt's cases that are planned and whole. Raises if the two attempts must not be mixed."""
    refusal = f"cannot resume {earlier.location}"
    advice = "repeat the first command in the first environment, or start again with --force"
    if earlier.manifest.shard != shard:
        was, now = ("/".join(map(str, each or ())) or "none" for each in (earlier.manifest.shard, shard))
        raise NumdiffError(f"{refusal}: --shard changed from {was} to {now}; {advice}")
    before = request_of(earlier)
    for each in fields(Request):
        was, now = getattr(before, each.name), getattr(request, each.name)
        if was != now:
            option = _OPTIONS.get(each.name, f"--{each.name.replace('_', '-')}")
            raise NumdiffError(f"{refusal}: {option} changed from {was} to {now}; {advice}")
    old, new = flattened(earlier.manifest.environment), flattened(plan.environment)
    for path in {**old, **new}:
        if path != "git.dirty" and old.get(path) != new.get(path):
            change = f"{path} changed from {value_text(old.get(path))} to {value_text(new.get(path))}"
            raise NumdiffError(f"{refusal}: {change}; {advice}")
    if earlier.manifest.code_digest != plan.code_digest:
        if earlier.manifest.complete:
            raise NumdiffError(
                f"{refusal}: it is complete, and the kernels' code has changed; replace it with --force"
            )
        return []  # The code was edited since, so every case runs again.
    backends = {slot(job): job.backends for job in plan.jobs}
    return [
        case
        for case in earlier.manifest.cases
        if slot(case) in backends
        and set(backends[slot(case)]) <= set(case.backends)
        and is_intact(case, earlier.store)
    ]
