# An OpenSSL whose client takes raw public keys (3.2 or later).
conda "openssl>=3.2"
