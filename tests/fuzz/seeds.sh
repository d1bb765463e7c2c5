#!/usr/bin/env bash
# Writes a fuzz target's first inputs into the current folder: seeds.sh NAME
set -euo pipefail
here=$(realpath "$(dirname "$0")")

tars() {
  local out=$PWD long
  tree=$(mktemp -d)
  trap 'rm -rf "$tree"' EXIT
  cd "$tree"
  long=$(printf 'long%.0s' {1..30})
  mkdir dir
  echo text | tee dir/file "$long" >/dev/null
  seq 400 >numbers
  truncate -s 20000 sparse
  echo end >>sparse
  ln dir/file hard
  ln -s dir link
  ln -s ../outside dir/near
  ln -s .. up
  mkfifo pipe
  # The last byte chooses `unsafe-entries`, and the size of the pieces.
  seed() { { tar -b1 -cf - "${@:3}" && printf %b "\\0$2"; } >"$out/seed-$1"; }
  seed gnu 6 --format=gnu --no-recursion dir numbers "$long"
  seed sparse 3 --format=gnu --sparse sparse
  seed pax 0 --format=posix numbers "$long"
  seed old 3 --format=v7 dir/file
  seed links 6 --format=ustar dir hard link link/file
  seed outside 1 -P --transform='s|^hard|../outside|' hard pipe up
  seed through-a-link 2 --transform='s|^hard|up/outside|' up hard
  for version in 0.0 0.1 1.0; do
    seed "pax-$version" 0 --format=posix --sparse --sparse-version=$version sparse
  done
}

case $1 in
decoder) split --lines=1 "$here/seeds.jsonl" seed- ;;
tar) tars ;;
job_file)
  printf 'a: &a {x: 3.10, y: ~}\nb:\n  <<: [*a, {z: }]\n  x: "\\u00e9"\n' >seed-merge
  printf -- '---\nrun: |\n  one\n  two\nargs: >-\n  a\n  b\ndata:\n  - &d [007, no]\n  - *d\n' >seed-blocks
  printf '{"a": [1, -2.5e3, true, null, "\\n"], "b": {"c": []}}' >seed-json
  printf 'a: &a [[[[[[[[x, x, x]]]]]]]]\nb: &b [*a, *a, *a]\nc: [[[[[*b, *b]]]]]\n' >seed-deep
  ;;
python)
  split --lines=1 - seed- <<'END'
{"lr": 1e-3, "layers": [64, -0, -0.0], "on": true, "off": null, "lr": 2.5E+16}
[NaN, Infinity, -Infinity, 1e999, 123456789012345678901234567890123456789012]
"\ud83d\ude00 \ud800 \u00e9 é \" ' \\ \/ \b\f\n\r\t"
{"a": [[[[{}]]], ], }
END
  { printf '[%.0s' {1..256} && printf ']%.0s' {1..256}; } >seed-deep
  ;;
*) echo "seeds.sh: there is no fuzz target '$1'" >&2 && exit 2 ;;
esac
