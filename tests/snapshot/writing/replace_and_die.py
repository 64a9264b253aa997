"""For each line of input, fork a child that replaces a snapshot, and signal it just before its Nth change."""

import json
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import deepdiff  # noqa: F401  Imported once, and not in every child.
import safetensors  # noqa: F401
import xxhash  # noqa: F401

from numdiff.formats.opening import open_snapshot
from numdiff.gate.accepting import accept
from numdiff.snapshot.manifest import files_of
from numdiff.snapshot.shards import merge_shards
from numdiff.snapshot.storage.folder import copy_files
from numdiff.snapshot.writing import staging
from numdiff.snapshot.writing.local import SharedFolderWriter

CHANGES = ("os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir", "os.chmod")


def by_accept(target, source):
    accept(open_snapshot(target), open_snapshot(source))


def by_merge(target, source):
    merge_shards([open_snapshot(source.with_name("shard"))], target, force=True, resume=True)


def by_ranks(target, source):
    new = open_snapshot(source)
    writer = SharedFolderWriter(target, replace(new.manifest, id=os.urandom(8).hex()), require_free=bool)
    copy_files(new.folder, set().union(*map(files_of, new.manifest.cases)), writer.root)
    writer.update(lambda shared: replace(shared, complete=True, cases=new.manifest.cases))


WAYS = {"accept": by_accept, "merge": by_merge, "ranks": by_ranks}


def replace_and_die(way, target, source, step, number, exchange):
    left = [step]

    def hook(event, arguments):
        if event in CHANGES:
            left[0] -= 1
            if not left[0]:
                signal.raise_signal(number)

    if not exchange:
        staging._exchange_folders = lambda *folders: False
    os.fsync = lambda descriptor: None  # It is slow, and only a power cut would show the difference.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.addaudithook(hook)
    try:
        WAYS[way](Path(target), Path(source))
    except KeyboardInterrupt:
        os._exit(130)
    os._exit(0)


if __name__ == "__main__":
    for line in sys.stdin:
        if not os.fork():
            replace_and_die(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
