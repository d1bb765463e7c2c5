#!/bin/bash
# Makes ROLE.json: what trainit 0.1.0 plans for each role of the first host in every-key.yaml.
# Usage: make.sh TRAINIT-0.1.0
set -euo pipefail
trainit=$(realpath "$1")
cd "$(dirname "$0")"
# The machine that the tests plan on.
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
mkdir -p "$root/proc/self"
printf 'Cpus_allowed_list:\t0-15\n' >"$root/proc/self/status"
for role in worker ps; do
  env -i TRAINIT_SYSROOT="$root" BATCH_SIZE=8 ASYNC_MODE=1 \
    "$trainit" plan --json -f every-key.yaml --role $role >$role.json
done
