# A plain machine for `trainit fleet`: sshd, git, a C compiler and Python 3.11, with three users
# whose login shells are of three families. The tests make the keys and the password.
base=$(image_of image-base)
image <<END
FROM $base
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      openssh-server openssh-client git gcc libc6-dev tcsh procps \
      python3 python3-dev python3-pip python3-setuptools python3-wheel \
 && rm -rf /etc/ssh/ssh_host_* /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
 && mkdir -p /run/sshd \
 && useradd -m -p '*' -s /bin/bash ada \
 && useradd -m -p '*' -s /usr/bin/tcsh bob \
 && useradd -m -p '*' -s /bin/dash cleo
END
