"""What reports say of a snapshot that holds a program's calls."""

from numdiff.snapshot.manifest import ProgramCall
from numdiff.snapshot.reader import Snapshot, stored_options
from numdiff.text import counted, listed, shell_line, shorten

_LISTED = 4


def describe_call(call: ProgramCall) -> str:
    """Return where a program made a call, and how often."""
    place = ", through ".join(call.sites) or "an unknown line"
    return f"{place}{f', in the test {call.test}' * bool(call.test)} ({counted(call.count, 'call')})"


def left_out(snapshot: Snapshot) -> list[str]:
    """Return a sentence for each kind of call that ``numdiff run`` left out. Any details follow a colon."""
    calls = [(case.kernel, case.call) for case in snapshot.manifest.cases if case.call]
    raised = {
        "backward passes": [kernel for kernel, call in calls if call.no_backward],
        "backward passes from a broadcast gradient": [kernel for kernel, call in calls if call.no_broadcast],
    }
    passes = [
        f"{kind} that raised an exception: of {listed(list(dict.fromkeys(kernels)), _LISTED)}"
        for kind, kernels in raised.items()
        if kernels
    ]
    return [*passes, *stored_options(snapshot)[0].left_out] if calls else []


def left_out_notes(snapshot: Snapshot) -> list[str]:
    """Return a note that says which of a program's calls a verdict does not cover, if there are any."""
    kinds = shorten([each.partition(": ")[0] for each in left_out(snapshot)], _LISTED)
    command = shell_line(["numdiff", "show", snapshot.location])
    return [f"not collected from the program: {'; '.join(kinds)} (see {command})"] if kinds else []
