# A running Docker Engine, which is not ours to install.
docker info >/dev/null || die "Docker is not installed, not running, or closed to this user"
verify docker version
