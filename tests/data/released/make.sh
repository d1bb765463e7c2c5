#!/bin/bash
# Makes staged.tar.gz: sources, and destinations with the records that trainit 0.1.0 wrote for them.
# Usage: make.sh TRAINIT-0.1.0
set -euo pipefail
trainit=$(realpath "$1")
here=$(realpath "$(dirname "$0")")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

mkdir -p v1/sub v2 v3 parts
echo 1 | tee v1/both v1/sub/one parts/a >/dev/null
echo 2 | tee v2/both v2/two parts/b >/dev/null
echo three >v3/both
ln -s sub/one v1/link
for name in v1 v2 v3; do tar -C $name -czf $name.tgz .; done
rm -r v1 v2 v3

# This path and a digest name an object alike wherever the fixture is unpacked.
fetch() { "$trainit" fetch --sha256 "$(sha256sum <"$1" | cut -c-64)" "/proc/self/cwd/$1" "$2"; }
fetch v1.tgz one
fetch v1.tgz both
fetch v2.tgz both
fetch v1.tgz mixed
fetch v3.tgz mixed
"$trainit" fetch --shard 0/2 parts share

export GIT_{AUTHOR,COMMITTER}_{NAME,EMAIL}=test GIT_TEMPLATE_DIR=
git init -qb main origin
echo 1 >origin/version
git -C origin add version
git -C origin commit -qm first
"$trainit" fetch git+origin code

tar --owner=0 --group=0 -czf "$here/staged.tar.gz" -- *
