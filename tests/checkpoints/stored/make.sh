#!/bin/bash
# Makes version-1.tar.gz: a store and a disk with a manifest, a pending list, a ledger and a verdict.
# Step 1 is committed, step 2 is whole and partly uploaded, and step 3 is torn.
# Usage: make.sh TRAINIT
set -euo pipefail
trainit=$(realpath "$1")
here=$(realpath "$(dirname "$0")")
scratch=$(realpath "$(mktemp -d)")
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/old"
cd "$scratch/old"

job() { "$trainit" --checkpoint "out=$scratch/store" --retry-timeout 1s -- sh -ec "$1"; }
save() { echo "mkdir out/step-$1; echo $1 | tee out/step-$1/model >'out/step-$1/100% odd'"; }
job "$(save 1); ln -s step-1 out/link; mkdir out/empty; echo 1 >out/train.log"

# With its plain path taken and no other place, one file of step 2 cannot be uploaded.
blocks=("../store/step-2/100% odd" ../store/.trainit-checkpoints/objects)
mkdir ../store/step-2
touch "${blocks[@]}"
job "$(save 2); until [ -e ../store/step-2/model ]; do sleep 0.1; done
     $(save 3); exec 5>>out/step-3/model; kill -9 \$\$" || true
rm "${blocks[@]}"
# Each try removes what the last one left, so this depends on when the job gave up.
cp out/step-2/model ../store/step-2/

# The test puts its own folder in place of SITE, and never runs in the same boot.
sed -i "s|$scratch|SITE|g; s|\"boot\":\"[^\"]*\"|\"boot\":\"another\"|" .trainit-for-out.checkpoint/*.json
tar -C .. --format=posix --owner=0 --group=0 -czf "$here/version-1.tar.gz" old store
