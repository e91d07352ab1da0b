#!/usr/bin/env bash
# Check that `recommend` gives the same lists on a two-node Ray cluster as in one process.
#
#   benchmarks/two_nodes.sh RUN [FLAG...]
#
# It needs Linux and root. Everything runs in namespaces of its own, with loopback alone, and ends
# with the script. Neither node can see RUN. Ray's own look-up of an outside address fails
# there, with a warning.
set -euo pipefail
if [[ $$ != 1 ]]; then
    exec unshare --net --pid --fork --mount-proc --kill-child bash "$0" "$@"
fi
ip link set lo up
run=$(realpath "${1:?Usage: two_nodes.sh RUN [FLAG...]}")
shift
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
address=127.0.0.1:6379
export RAY_USAGE_STATS_ENABLED=0
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$RANDOM$RANDOM$RANDOM$RANDOM

start_node() {
    mkdir "$scratch/$1"
    TMPDIR=$scratch/$1 unshare --mount bash -c 'mount -t tmpfs none "$0" && "$@"' "$run" \
        ray start --node-ip-address=127.0.0.1 --num-cpus=1 --object-store-memory=500000000 \
        "${@:2}" > "$scratch/$1.log" 2>&1 || { cat "$scratch/$1.log"; exit 1; }
}
start_node first --head --port=6379 --include-dashboard=false --temp-dir="$scratch/ray"
start_node second --address=$address

# Each job unpacks the run in its node's temporary directory.
while sleep 0.05; do compgen -G "$scratch/*/kgil*" || true; done > "$scratch/jobs" &
python -m recbole_kgil recommend "$run" "$@" --ray_address=$address --output="$scratch/cluster.csv"
python -m recbole_kgil recommend "$run" "$@" --output="$scratch/alone.csv"
cmp "$scratch/cluster.csv" "$scratch/alone.csv"
echo "The same $(wc -l < "$scratch/alone.csv") lines, byte for byte. Jobs seen on each node:"
sort -u "$scratch/jobs" | awk -F/ '{print $(NF-1)}' | uniq -c
