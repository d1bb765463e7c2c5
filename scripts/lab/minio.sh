# MinIO, an S3 server, with s5cmd as its client.
conda minio-server s5cmd
