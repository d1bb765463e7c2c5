# The programs that make the test archives, and the peers that unpack them.
programs tar=tar bsdtar=libarchive-tools gzip=gzip pigz=pigz igzip=isal zstd=zstd bzip2=bzip2 \
  xz=xz-utils lz4=lz4 lzip=lzip lzop=lzop compress=ncompress zip=zip unzip=unzip 7z=p7zip-full git=git
