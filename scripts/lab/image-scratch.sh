# An image with no files at all.
need docker
tar -c --files-from /dev/null | docker import - "$(image_tag)"
verify docker image inspect "$(image_tag)"
