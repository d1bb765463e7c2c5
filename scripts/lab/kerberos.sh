# MIT Kerberos: a KDC and its clients.
conda krb5
