#!/usr/bin/env bash
# Prepares data, runs 100 trials on four GPUs, then picks the best. The trials only pretend to use them, so this runs
# without any, and on those that a machine has. It uses `headlet` from PATH, or the binary that $HEADLET names.
set -euo pipefail

headlet=$(realpath "$(command -v "${HEADLET:-headlet}")")
work=$(mktemp -d)
export HEADLET_HOME=$work/state HEADLET_GPUS=0,1,2,3 HEADLET_CPUS=4
trap '"$headlet" cancel --all || true; "$headlet" shutdown; rm -rf "$work"' EXIT
cd "$work"

prepare=$("$headlet" submit --name prepare --gpus 0 -c 'mkdir results && echo 42 > target')

# Every 25th trial fails once, and is retried.
sweep=$("$headlet" submit --name sweep --after "$prepare" --array 0-99 --gpus 1 \
    --retries 2 --retry-delay 0.1s --timeout 1m -c '
    trial=$HEADLET_ARRAY_INDEX
    if ((trial % 25 == 0)) && mkdir "failed-$trial" 2>/dev/null; then exit 1; fi
    echo "$(((trial - $(<target)) ** 2)) $trial $CUDA_VISIBLE_DEVICES" > "results/$trial"')

"$headlet" run --name summary --gpus 0 --after-any "$sweep" -c '
    sort -n results/* | { read -r loss trial gpu; echo "best: trial $trial, loss $loss, on GPU $gpu"; }'
"$headlet" queue --all
