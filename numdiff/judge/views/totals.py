"""Comparing each parameter's ``.grad`` as the block left it. Only that shows the reduction over ranks."""

from dataclasses import dataclass, replace
from functools import cached_property

from numdiff.judge.results import Finding
from numdiff.judge.views.ranks import CallId, RankedCalls, without_rank
from numdiff.snapshot.ids import GRAD, PARAM, TensorId
from numdiff.snapshot.manifest import NO_RUN, TOTAL, Case, Entry
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.recordings import is_step, replayed_from

_ADVICE = "record with optimizer=..., or begin the block without gradients and end it before zero_grad()"
_NOT_COMPARED = "the parameters' .grad after the reduction over ranks was not compared"
_NO_REPLAY = "a replay never communicates, so compare two plain recordings too"
_LOST = "new has no .grad from this block, so its reduction over ranks may be wrong or missing"


@dataclass(frozen=True, eq=False)
class Totals:
    """The ``.grad`` that two recordings stored, each as a part of one call's share of it."""

    old: RankedCalls
    new: RankedCalls

    def views(self) -> tuple[Snapshot, Snapshot]:
        """Return both recordings with their totals as results. One that new lost is unread, and so inconclusive."""
        return self._view(self.old), self._view(self.new)

    def warnings(self) -> list[str]:
        """Return a warning if there are gradients, and nothing else tells of their reduction."""
        if not self._shares or self._paired or self._lost or self._has_steps:
            return []
        return [f"{_NOT_COMPARED}: {_NO_REPLAY if self._is_replay else _ADVICE}"]

    def with_reason(self, finding: Finding) -> Finding:
        """Return a finding about a total that new lost with its own reason and advice, and any other as it is."""
        if finding.gap == "inconclusive" and without_rank(finding.id) in self._lost_ids:
            return replace(finding, reason=_LOST, advice=_ADVICE)
        return finding

    @cached_property
    def _lost_ids(self) -> set[str]:
        return {f"{share}.{TOTAL}" for share in self._lost}

    @cached_property
    def _shares(self) -> list[TensorId]:
        """The shares of parameters' gradients that both sides have."""
        ids = (id for id in self.old.all_tensor_ids() if (id.name or "").startswith(f"{GRAD}.{PARAM}."))
        return [id for id in ids if self.new.entries(id)]

    @cached_property
    def _paired(self) -> set[TensorId]:
        return {id for id in self._shares if _has_total(self.old, id) and _has_total(self.new, id)}

    @cached_property
    def _lost(self) -> set[TensorId]:
        """The shares whose total only old has, where nothing else shows new's reduction."""
        if self._has_steps or self._is_replay:
            return set()
        return {id for id in self._shares if _has_total(self.old, id)} - self._paired

    @property
    def _is_replay(self) -> bool:
        return any(replayed_from(side.snapshot) for side in (self.old, self.new))

    @cached_property
    def _has_steps(self) -> bool:
        """Whether both sides have an optimizer's steps, whose inputs are the reduced gradients."""
        return all(any(is_step(key) for _, key in side.calls) for side in (self.old, self.new))

    def _view(self, side: RankedCalls) -> Snapshot:
        made = {
            case.id: self._with_totals(call, case)
            for call, cases in side.calls.items()
            for case in cases.values()
        }
        manifest = side.snapshot.manifest
        return replace(side.snapshot, manifest=replace(manifest, cases=[made[c.id] for c in manifest.cases]))

    def _with_totals(self, call: CallId, case: Case) -> Case:
        run = case.backends.get("", NO_RUN)
        totals, lost = {}, {}
        for name, entry in run.tensors.items():
            share = TensorId(*call, "", name)
            if share in self._paired and TOTAL in entry.parts:
                totals[f"{name}.{TOTAL}"] = _total_of(entry)
            elif share in self._lost:
                lost[f"{name}.{TOTAL}"] = _LOST
        run = replace(run, tensors=run.tensors | totals, unread=run.unread | lost)
        return replace(case, backends={"": run}) if totals or lost else case


def _has_total(side: RankedCalls, share: TensorId) -> bool:
    return any(TOTAL in each.parts for each in side.entries(share).values())


def _total_of(share: Entry) -> Entry:
    """Return the ``.grad`` that is stored with a share. It has the share's noise only if the share is all of it."""
    total = share.parts[TOTAL]
    return replace(total, model_noise=share.model_noise if total.digest == share.digest else None)
