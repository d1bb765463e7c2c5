# kube-apiserver, etcd and kubectl, for checking manifests.
conda kubernetes-server kubernetes-client etcd
programs openssl=openssl
