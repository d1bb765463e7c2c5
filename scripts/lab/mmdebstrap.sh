# mmdebstrap, which builds a Debian root from packages.
apt_install debian-archive-keyring
programs mmdebstrap=mmdebstrap
