#!/bin/bash
# Stages every kind of source, with every option that goes into the id of a staged object.
# make.sh runs it with trainit 0.1.0, and a test then runs it in the same folder with today's binary.
# Usage: stores.py kinds.sh TRAINIT
set -euo pipefail
trainit=$1
count=0
fetch() {
  count=$((count + 1))
  "$trainit" fetch "$@" "kind-$count"
}

for unpack in auto always never; do
  for entries in refuse skip keep-links; do
    fetch --unpack $unpack --unsafe-entries $entries s3://box/folder
  done
  fetch --unpack $unpack s3://box/folder/packed.tar.gz
done
for store in s3://box s3a://box gs://box az://box afs://cluster; do
  fetch $store/folder/plain.zip
  fetch $store/folder/
  fetch --shard 1/2 $store/folder
done
fetch 'afs://cluster/folder/*/*.csv'
fetch 'http://files.test/box/folder/plain.tar?edition=2&sig=any'
fetch http://files.test/box/folder/plain.tar?without=etag
fetch --sha256 "$(sha256sum <store/folder/plain.tar | cut -c-64)" http://files.test/box/folder/plain.tar
# This path names an object alike wherever the fixture is unpacked.
fetch /proc/self/cwd/store/links
fetch file:///proc/self/cwd/store/links
fetch /proc/self/cwd/local.txt
