#!/usr/bin/env bash
# The studies behind docs/claims.md, cheapest first.
#
#   benchmarks/studies.sh OUTPUT [PATTERN] [FLAG...]
#
# PATTERN picks studies by name, as in 'noise-*' or '*-lastfm-2k', and the flags go to each, as in
# --data_path=DIRECTORY. Finished runs are kept in OUTPUT/runs and shared, so the script can be stopped
# and started again, and two copies can run with different patterns. The cache does not see a change
# to the code within one version: after such a change, delete OUTPUT/runs.
set -euo pipefail
output=${1:?Usage: studies.sh OUTPUT [PATTERN] [FLAG...]}
pattern=${2:-*}
flags=("${@:3}")
trials=${TRIALS:-4}

study() {
    local name=$1-$2 kind=$1 dataset=$2
    shift 2
    # shellcheck disable=SC2053
    [[ $name == $pattern ]] || return 0
    python -m recbole_kgil study "$kind" --dataset="$dataset" --threads=1 \
        --output_dir="$output/$name" --cache_dir="$output/runs" "$@" "${flags[@]}"
}

recipe='--variants={LightGCN + recipe: {model: LightGCN, loss: softmax}}'
tuned=(--seeds=5 --trials="$trials" --models=KGIL,KGILPlus,LightGCN,KGIN,EASE,ItemKNN --with_recipe)

study kg-value lastfm-2k --seeds=5
study ablation lastfm-2k --seeds=5 --models=KGIL
study sensitivity lastfm-2k --models=KGIL
study noise lastfm-2k --rates=0.2 --models=KGIL,KGILPlus "$recipe"
study compare lastfm-2k "${tuned[@]}"
study cold-start lastfm-2k "${tuned[@]}"
study kg-value lastfm --models=KGIL
study ablation lastfm --models=KGIL
study compare lastfm --models=KGIL,KGILPlus,ItemKNN "$recipe"
study noise lastfm --noise_kinds=interactions --rates=0.2 --models=KGIL "$recipe"
