"""Making the views that a comparison judges, and putting what they did into its result.

The steps are renaming, joining ranks, moving the weights of fused modules and rounding to one dtype, in that order.
Each leaves a snapshot that needs nothing as it is.
"""

from dataclasses import dataclass, field, replace

from numdiff.judge.policy.name_map import MapIndex
from numdiff.judge.policy.rules import Policy
from numdiff.judge.results import Comparison
from numdiff.judge.views.blame import check_replicas, name_ranks
from numdiff.judge.views.fused_weights import with_fused_weights
from numdiff.judge.views.precision import Rounder
from numdiff.judge.views.proposal import propose_maps
from numdiff.judge.views.ranks import Joiner, RankedCalls, are_split_alike, without_rank
from numdiff.judge.views.renaming import Renamer, with_stored_name
from numdiff.judge.views.totals import Totals
from numdiff.snapshot.ids import is_glob
from numdiff.snapshot.manifest import RECORDING
from numdiff.snapshot.reader import Snapshot
from numdiff.text import counted, shell_line, shorten

_ONE_PROCESS = (
    "record the model in one process, which measures its noise, and compare each job with that as old"
)
_LESS_ROUNDING = "these cannot be replayed, so record both in a finer dtype or with fewer layers"


@dataclass
class Views:
    """Two snapshots as they are judged, with what a report must say of that."""

    old: Snapshot
    new: Snapshot
    policy: Policy  # With the ids that the views have.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    totals: Totals | None = None
    joiner: Joiner | None = None
    by_rank: RankedCalls | None = None  # New's calls, if each rank is held to the same rank of old.
    rounder: Rounder | None = None
    advice: str | None = None  # What would settle accumulated rounding, if a replay of old is not the way.

    def finish(self, comparison: Comparison) -> Comparison:
        """Return the comparison of the views in terms of what is stored: its dtypes, its ranks and its names."""
        if self.rounder:
            findings = list(map(self.rounder.as_stored, comparison.findings))
            comparison = replace(comparison, findings=findings, dtypes_differ=bool(self.rounder.stored))
        if self.totals:
            comparison = replace(comparison, findings=list(map(self.totals.with_reason, comparison.findings)))
        if self.joiner:
            comparison = name_ranks(comparison, self.joiner)
        if self.by_rank:
            comparison = check_replicas(comparison, self.by_rank)
        # In a recording, renamed modules may pass for fused ones, and then nothing is added.
        may_be_renamed = self.old.manifest.kind == RECORDING or "added" in comparison.counts
        if may_be_renamed and (maps := propose_maps(self.old, self.new)):
            flags = shell_line(word for each in maps for word in ("--map", str(with_stored_name(each))))
            note = f"names differ where order and shapes agree: if they are the same, add {flags}"
            return replace(comparison, notes=(*comparison.notes, note))
        return comparison


def make_views(old: Snapshot, new: Snapshot, policy: Policy) -> Views:
    """Return views of the snapshots in which the tensors that belong together have one name, shape and dtype."""
    views = Views(old, new, policy)
    if policy.maps:
        _rename(views)
    if old.manifest.kind == new.manifest.kind == RECORDING:
        if any("ranks" in side.manifest.request for side in (old, new)):
            _join(views)
        views.old, views.new = with_fused_weights(views.old, views.new)
    if policy.allow_dtype_change:
        _round(views)
    return views


def _rename(views: Views) -> None:
    renamer = Renamer(views.old, views.new, MapIndex(views.policy.maps))
    views.new = renamer.view()
    if renamer.renamed:
        views.advice = _LESS_ROUNDING
        views.notes.append(f"the maps gave {counted(renamer.renamed, 'name')} in new the one that old has")
    views.warnings += [
        f"the map {str(each)!r} pairs nothing: it needs a name in old, then '=' and a name in new"
        for each in views.policy.maps
        if each not in renamer.used
    ]


def _join(views: Views) -> None:
    views.totals = Totals(RankedCalls(views.old), RankedCalls(views.new))
    views.old, views.new = views.totals.views()
    views.warnings += views.totals.warnings()
    old, new = RankedCalls(views.old), RankedCalls(views.new)
    views.advice = _ONE_PROCESS if old.ranks[1:] else _LESS_ROUNDING
    if are_split_alike(old, new):
        views.by_rank = new
        return
    views.joiner, views.policy = Joiner(old, new), _for_joined_ranks(views.policy)
    views.old, views.new = views.joiner.views()
    sides = (
        f"{name}'s {len(side.ranks)} ranks" for name, side in (("old", old), ("new", new)) if side.ranks[1:]
    )
    views.notes.append(f"{' and '.join(sides) or 'the ranks'} were joined into whole tensors")
    for name, side in (("old", old), ("new", new)):
        if len(set(map(repr, side.job.data.values()))) > 1:
            loss = "mean" if views.joiner.is_loss_averaged else "sum"
            views.notes.append(
                f"{name}'s ranks have different data: the batch is theirs in rank order, "
                f"and the loss is the {loss} of theirs"
            )


def _for_joined_ranks(policy: Policy) -> Policy:
    """Return the policy with the rank taken out of each id that was pasted from a report.

    A glob keeps its rank, or a rule for ``*/rank=1,*`` would apply to everything.
    """

    def joined(pattern: str) -> str:
        return pattern if is_glob(pattern) else without_rank(pattern)

    rules = tuple(replace(rule, match=joined(rule.match)) for rule in policy.rules)
    return replace(policy, rules=rules, only=tuple(map(joined, policy.only)))


def _round(views: Views) -> None:
    views.rounder = Rounder(views.old, views.new)
    views.old, views.new = views.rounder.views()
    changes = dict.fromkeys(
        f"{was} against {now}" for was, now in views.rounder.stored.values() if was != now
    )
    if changes:
        views.notes.append(f"judged at the coarser dtype: {', '.join(shorten(list(changes), 3))}")
