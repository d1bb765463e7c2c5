# OpenSSH's client and server, linked into bin/.
programs ssh=openssh-client ssh-keygen=openssh-client sshd=openssh-server
