"""One call of one module, one dumped value or one parameter's update, while it is being recorded."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from numdiff.recording.arguments import ArgTemplate
from numdiff.recording.state import Generators
from numdiff.snapshot.ids import UPSTREAM, role
from numdiff.snapshot.manifest import Case, Run, StoredNote
from numdiff.snapshot.recordings import Timing


@dataclass(frozen=True)
class Returned:
    """What a replay needs to stand in for a call within its parent."""

    pattern: ArgTemplate
    handed_on: dict[str, str]  # The outputs that are the very same object as an input, with its name.
    reshaped: dict[str, str]  # Likewise, those that are a whole input in another shape.
    changed: list[str]  # The inputs that it changed in place.
    generators: Generators
    arguments: ArgTemplate | None  # As it left them, if it wrote into an object or a container among them.
    written: set[str]  # The names of those writes.
    # The objects and containers of the user's own run, which no side run may write to.
    holders: dict[int, Any]


@dataclass(eq=False)
class ModuleCall:
    case: Case  # Its runs are filled in as the call goes on.
    timing: Timing
    module: nn.Module | None  # None for a dump, and for a parameter's part in a step.
    old: Case | None = None  # The same call in the recording that is replayed.
    children: list["ModuleCall"] = field(default_factory=list)
    # If it is outermost, all calls and dumps within it.
    inner: list["ModuleCall"] = field(default_factory=list)
    below: set[nn.Module] = field(default_factory=set)  # The recorded modules that ran during it.
    returned: Returned | None = None
    parent: "ModuleCall | None" = None
    # For each gradient, those that it is the sum of.
    passes: dict[str, set[int]] = field(default_factory=dict)

    @property
    def results(self) -> Run:
        return self.case.backends[""]

    def _most_passes(self) -> int:
        return max((len(each) for name, each in self.passes.items() if role(name) == UPSTREAM), default=0)

    def finished(self) -> Case:
        for name, passes in self.passes.items():  # ``autograd.grad`` computes only what it is asked for.
            maker, run = (self.parent, self.case.inputs) if role(name) == UPSTREAM else (self, self.results)
            if maker is not None and len(passes) < maker._most_passes():
                run.notes.append(StoredNote.GRADIENT_LEFT_OUT.sentence(name))
        reference = self.case.reference
        return replace(
            self.case,
            params=self.timing.as_params(),
            reference=reference if reference and (reference.tensors or reference.notes) else None,
        )
