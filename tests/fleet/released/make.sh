#!/bin/bash
# Makes state.tar.gz: all that trainit 0.1.0 leaves on a host and on the operator's machine, after
# one run that it collected and one that it did not. One container is both, with the tests' paths.
# Usage: make.sh TRAINIT-0.1.0
set -euo pipefail
here=$(realpath "$(dirname "$0")")
image=$(cat "$("$here/../../../scripts/need" image-fleet)/image")
docker run --rm -i --init --network=none --hostname=node1 --add-host=node1:127.0.0.1 \
  --volume="$(realpath "$1"):/usr/local/bin/trainit:ro" --volume="$here/../programs:/programs:ro" \
  --volume="$here/job.yaml:/job.yaml:ro" "$image" bash -e >"$here/state.tar.gz" <<'END'
exec 3>&1 >&2
mkdir -p /shared/work/{src,lib} /shared/store/{parts,origin}
ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519
cp ~/.ssh/id_ed25519.pub /shared/key.pub
/programs/host.sh ada 22 key &
until (: </dev/tcp/node1/22) 2>/dev/null; do sleep 0.1; done

cd /shared/store
echo 1 | tee parts/{a,b} origin/version >/dev/null
tar -C parts -czf all.tar.gz a b
export GIT_{AUTHOR,COMMITTER}_{NAME,EMAIL}=test GIT_TEMPLATE_DIR=
git -C origin init -qb main
git -C origin add version
git -C origin commit -qm first
chown -R ada .

cd /shared/work
sed "s/DIGEST/$(sha256sum </shared/store/all.tar.gz | cut -c-64)/" /job.yaml >job.yaml
echo 1 >lib/source
echo 'echo loss 0.5; cat all/a >model; exit "${1:-0}"' >src/train.sh
trainit fleet run -f job.yaml </dev/null
trainit fleet run -f job.yaml --name left --detach -- sh train.sh 3 </dev/null
while pgrep -u ada >/dev/null; do sleep 0.1; done

# Only its name matters.
truncate -s 0 /home/ada/trainit-fleet/.trainit-fleet/node1/trainit-*
# The ledger tells files by their times, to the nanosecond.
tar --format=posix -C / -czf - home/ada/trainit-fleet shared/work shared/store >&3
END
