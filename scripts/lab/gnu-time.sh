# GNU time, which reports the peak memory of a command.
apt_install time
mkdir -p bin
ln -s /usr/bin/time bin/time
