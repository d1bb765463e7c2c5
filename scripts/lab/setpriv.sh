# setpriv, and the right to become another user with it.
programs setpriv=util-linux
verify setpriv --reuid=65534 --regid=65534 --clear-groups true
