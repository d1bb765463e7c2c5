#!/bin/bash
# Makes records.tar.gz: the records and the results file of runs of trainit 0.1.0, one for each way
# in which a run can end. They run in a container, so that the samples tell nothing of its machine.
# Usage: make.sh TRAINIT-0.1.0
set -euo pipefail
here=$(realpath "$(dirname "$0")")
image=$(cat "$("$here/../../../scripts/need" image-busybox)/image")
docker run --rm -i --network=none --hostname=node1 --volume="$(realpath "$1"):/trainit:ro" \
  "$image" sh -e >"$here/records.tar.gz" <<'END'
mkdir /work && cd /work
run() {
  name=$1
  shift
  /trainit --record "$name" --results results.csv --labels "case=$name" --sample-interval 1s \
    --metrics 'loss=loss ([0-9.]+)' "$@" >&2 </dev/null || true
}
run succeeded --nproc-per-node 2 -- sh -c 'echo loss 0.5; sleep 3; echo loss 0.25'
run failed --max-restarts 1 -- sh -c 'echo out of memory >&2; exit 3'
run killed -- sh -c 'kill -KILL $$'
run stalled --stall-timeout 1s -- sleep 99
echo 'setup: ["read -r _ _ _ init _ </proc/$PPID/stat; kill $init; exec sleep 9"]' >/job.yaml
run stopped -f /job.yaml -- true
run no-command -- absent
run no-data --data absent -- true
run not-joined --hosts localhost,127.0.0.2 --node-rank 0 --join-timeout 1s -- true
echo 'setup: [exit 4]' >/job.yaml
run step-failed -f /job.yaml -- true
tar -czf - -- *
END
