#!/bin/sh
# Captures a Triton softmax, plants a bug in a copy of it, captures that, and compares the two.
set -eu
kernel=$(cd "$(dirname "$0")" && pwd)/fused_softmax.py
mkdir -p snapshots/demo
cd snapshots/demo

run() {
  printf '\n$ %s\n' "$*"
  "$@"
}

cp "$kernel" kernels.py
run numdiff capture kernels.py -o old --force

printf '\nThe bug: columns past the end of a row now load as 0, not as minus infinity.\n'
sed 's/other=float("-inf")/other=0.0/' "$kernel" >kernels.py
run numdiff capture kernels.py -o new --force --inputs-from old

status=0
run numdiff compare old new || status=$?
if [ "$status" -ne 1 ]; then
  echo "numdiff should have caught the bug and exited 1, but exited $status" >&2
  exit 1
fi
printf '\nnumdiff caught the bug. The snapshots are in snapshots/demo.\n'
