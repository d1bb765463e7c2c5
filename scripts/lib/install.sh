# shellcheck shell=bash disable=SC2154
# Helpers for the recipes in scripts/lab. scripts/need sets $scripts, $cache and $prefix.

die() {
  echo "need: $*" >&2
  exit 1
}

# need NAME: installs another prerequisite and prints its prefix.
need() { "$scripts/need" "$@"; }

# verify COMMAND...: the prerequisite is installed again whenever this command fails.
verify() { printf '%s\n' "${*@Q}" >>"$prefix/.verify"; }

as_root() {
  if [ "$(id -u)" = 0 ]; then
    "$@"
  elif command -v sudo >/dev/null; then
    sudo "$@"
  else
    die "this needs root, and there is no sudo: $*"
  fi
}

# apt_install PACKAGE...: Debian or Ubuntu packages, system-wide.
apt_install() {
  local package missing=()
  for package; do
    # shellcheck disable=SC2016
    local present=(sh -c 'dpkg-query -Wf "\${Status}" "$0" | grep -q "ok installed"' "$package")
    verify "${present[@]}"
    "${present[@]}" 2>/dev/null || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  command -v apt-get >/dev/null || die "there is no apt-get to install ${missing[*]}"
  local apt=(as_root flock /tmp/apt.lock env DEBIAN_FRONTEND=noninteractive
    apt-get -qy -o DPkg::Lock::Timeout=600 --no-install-recommends)
  "${apt[@]}" install "${missing[@]}" && return
  # One unreachable third-party source fails the update, though the lists we need have arrived.
  "${apt[@]}" update || true
  "${apt[@]}" install "${missing[@]}"
}

# programs PROGRAM=PACKAGE...: links each program into $prefix/bin, and installs its package only
# if the machine lacks it. So it works on any distribution that already has the program.
programs() {
  local pair path PATH=$PATH:/usr/sbin:/sbin
  mkdir -p "$prefix/bin"
  for pair; do
    command -v "${pair%=*}" >/dev/null || apt_install "${pair#*=}"
    path=$(command -v "${pair%=*}")
    ln -sf "$path" "$prefix/bin/"
    verify test -x "$path"
  done
}

# uv ARGS...: uv, with the index and certificates that pip is set to use.
uv() {
  local tool index cert settings=("UV_CACHE_DIR=$cache/uv-cache" UV_PYTHON_DOWNLOADS=never)
  tool=$(need uv)
  index=${PIP_INDEX_URL:-$("$tool/bin/pip" config list | sed -n "s/^global.index-url='\(.*\)'/\1/p")}
  cert=${PIP_CERT:-$("$tool/bin/pip" config list | sed -n "s/^global.cert='\(.*\)'/\1/p")}
  [ -z "$index" ] || settings+=("UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index}")
  [ -z "$cert" ] || settings+=("SSL_CERT_FILE=$cert")
  env UV_HTTP_TIMEOUT=300 "${settings[@]}" "$tool/bin/uv" "$@"
}

# venv REQUIREMENT...: makes $prefix a Python environment ($prefix/bin/python) with these packages.
# Call it again to add more; options such as --no-deps pass through. PYTHON picks the interpreter.
venv() {
  [ -x "$prefix/bin/python" ] || uv venv -q --allow-existing --python "${PYTHON:-python3}" "$prefix"
  verify "$prefix/bin/python" -Sc ''
  uv pip install --python "$prefix/bin/python" "$@"
}

# conda SPEC...: conda-forge packages, with their programs in $prefix/bin. Call it first, and once.
conda() {
  command -v micromamba >/dev/null ||
    die "micromamba is needed for $*: install it as the Mamba project's manual says, and put it on PATH"
  # micromamba refuses a folder that exists unless it looks like an environment.
  mkdir -p "$prefix/conda-meta"
  touch "$prefix/conda-meta/history"
  MAMBA_ROOT_PREFIX=$cache/mamba flock "$cache/mamba.lock" \
    micromamba install -y -q --no-pyc -p "$prefix" --override-channels -c conda-forge "$@"
}

# image_tag: this recipe's image name, which it also leaves in $prefix/image.
image_tag() {
  local folder=${prefix##*/}
  echo "trainit-lab/${folder%-*}:${folder##*-}" | tee "$prefix/image"
}

# image [OPTION...] <DOCKERFILE: builds this recipe's image, with no build context.
# The host's network serves the build, since a bridge may lack its proxy or name server.
image() {
  docker build --network host --force-rm --tag "$(image_tag)" "$@" -
  verify docker image inspect "$(image_tag)"
}

# image_of NAME: the image of another recipe.
image_of() {
  local other
  other=$(need "$1") && cat "$other/image"
}
