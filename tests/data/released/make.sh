#!/bin/bash
# Makes the archives beside it: sources, and what trainit 0.1.0 staged from them and set up.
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
git -C origin tag v1
"$trainit" fetch git+origin code
"$trainit" fetch git+origin@v1 tagged
# git notes where it fetched from.
sed -i "s|$PWD|/fixture|" {code,tagged}/.git/{config,FETCH_HEAD}

tar --owner=0 --group=0 -czf "$here/staged.tar.gz" -- *
rm -rf -- *

mkdir -p store/folder/sub store/links/sub
echo 1 | tee a b c local.txt store/folder/sub/{one,two}.csv >/dev/null
tar --owner=0 --group=0 -czf store/folder/packed.tar.gz a
tar --owner=0 --group=0 -cf store/folder/plain.tar b
python3 -m zipfile -c store/folder/plain.zip c
rm a b c
chmod 755 store/links/sub
ln -s sub store/links/link
"$here/stores.py" "$here/kinds.sh" "$trainit"
# No archive can restore these times, and they are a part of a local file's id.
stat -c '%s %.9Y %.9Z' local.txt >local.stat
tar --owner=0 --group=0 -czf "$here/kinds.tar.gz" -- *
rm -rf -- *

mkdir -p lib/src/deep
echo 1 | tee lib/src/deep/file lib/src/deep.txt lib/src/z a >/dev/null
ln -s z lib/src/link
tar --owner=0 --group=0 -czf a.tgz a
cat >job.yaml <<END
command: "true"
env: {SEED: 1}
data: [{source: /proc/self/cwd/a.tgz, sha256: "$(sha256sum <a.tgz | cut -c-64)"}]
setup:
  - echo plain >>steps
  - echo plain >>steps
  - {run: echo inputs >>../steps, dir: lib, env: {CC: gcc, AR: ar}, inputs: [src, absent]}
END
env -i PATH="$PATH" "$trainit" -f job.yaml
# A job does not wait for the disk, so only this makes its record outlast the boot.
fetch a.tgz data
tar --owner=0 --group=0 -czf "$here/set-up.tar.gz" -- * .trainit-setup
