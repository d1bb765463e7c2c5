# What makes network namespaces and joins them, for a user who may make a user namespace.
programs ip=iproute2 unshare=util-linux nsenter=util-linux
bin/unshare --map-root-user --net bin/ip link add eth0 type veth peer name eth1
