# Plain Debian. Tests need no container registry wherever apt can build it.
need docker
if command -v apt-get >/dev/null; then wanted=--build; else wanted=debian:bookworm-slim; fi
base=$("$scripts/base-image" $wanted)
image <<<"FROM $base"
