#!/bin/sh
# A plain machine: host.sh USER PORT key|password
set -eu
[ -e /etc/ssh/key ] || ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/key
if [ "$3" = key ]; then
  install -D -o "$1" /shared/key.pub "/home/$1/.ssh/authorized_keys"
else
  echo "$1:$(cat /shared/password)" | chpasswd -c SHA256
fi
# Login scripts that print are common, and they break scp.
echo 'printf "Welcome to the cluster"' | tee "/home/$1/.bashrc" >"/home/$1/.cshrc"
exec /usr/sbin/sshd -D -e -f /dev/null -h /etc/ssh/key -p "$2" \
  -o KexAlgorithms=curve25519-sha256 -o Ciphers=aes128-gcm@openssh.com
