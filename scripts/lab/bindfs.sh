# A FUSE file system, whose server a test suspends to make a volume hang.
programs bindfs=bindfs unshare=util-linux
verify test -w /dev/fuse
verify unshare --mount true
