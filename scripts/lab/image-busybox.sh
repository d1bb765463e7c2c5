# A userland that is not Debian's: BusyBox alone, with no C library, passwd file or bash.
need docker
# Unpacked and not installed, since it would replace the machine's own busybox.
apt-get download busybox-static || { as_root flock /tmp/apt.lock apt-get -q update || true; apt-get download busybox-static; }
dpkg-deb -x busybox-static*.deb package
mkdir -p root/bin && mkdir -m 1777 root/tmp
cp "$(find package -type f -path '*bin/busybox')" root/bin/
for applet in $(root/bin/busybox --list | grep -vx busybox); do ln -s busybox "root/bin/$applet"; done
tar -cC root --owner=0 --group=0 . | docker import - "$(image_tag)"
verify docker image inspect "$(image_tag)"
