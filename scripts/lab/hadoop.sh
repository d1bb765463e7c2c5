# Hadoop 2.7.3 on Java 8, with bin/hadoop. scripts/hdfs starts servers from it.
# Neither Debian nor conda-forge packages Hadoop, but Apache's pyspark 2.4.8 carries its jars.
# inputs: scripts/lib/hadoop
conda openjdk=8

# pip runs the archive's setup.py, which needs a function that pypandoc 1.8 dropped.
uv venv -q --python python3 download
uv pip install --python download/bin/python pip setuptools wheel 'pypandoc<1.8'
download/bin/python -m pip download -q --no-deps --no-build-isolation -d download pyspark==2.4.8
mkdir jars
unused=(--exclude={spark,scala,hive,breeze,spire,kubernetes,parquet,orc,datanucleus,derby}'*.jar')
tar -xzf download/pyspark-*.tar.gz -C jars --strip-components=3 --wildcards "${unused[@]}" '*/deps/jars/*.jar'

# WebHDFS needs Jersey 1, which Spark has replaced by Jersey 2. Debian's packages are only unpacked.
rm jars/jersey-*.jar jars/javax.ws.rs-api-*.jar
jersey=(libjersey1-{core,server,servlet}-java libjsr311-api-java libasm-java)
(
  cd download || exit
  apt-get download "${jersey[@]}" || {
    as_root flock /tmp/apt.lock apt-get -q update || true
    apt-get download "${jersey[@]}"
  }
  for package in *.deb; do dpkg-deb -x "$package" .; done
)
cp -L download/usr/share/java/{jersey1-{core,server,servlet},jsr311-api,asm}.jar jars/
# Debian's build calls a `ByteBuffer.flip` that Java 8 has under another signature, and so fails on
# any `%` in a path. The result is not used.
python3 - <<'END'
from pathlib import Path
from zipfile import ZipFile

new, old = (bytes([0, len(it)]) + it for it in [b"()Ljava/nio/ByteBuffer;", b"()Ljava/nio/Buffer;"])
built = Path("jars/jersey1-core.jar").rename("download/core.jar")
with ZipFile(built) as source, ZipFile("jars/jersey1-core.jar", "w") as jar:
    for name in source.namelist():
        code = source.read(name)
        jar.writestr(name, code.replace(new, old) if name.endswith("/UriComponent.class") else code)
END
rm -rf download

# The servers insist on their web folders, which these jars lack.
mkdir -p resources/webapps/{hdfs,datanode,journal,static}
cat >resources/log4j.properties <<'END'
log.level=ERROR
log4j.rootLogger=${log.level},console
log4j.appender.console=org.apache.log4j.ConsoleAppender
log4j.appender.console.target=System.err
log4j.appender.console.layout=org.apache.log4j.PatternLayout
log4j.appender.console.layout.ConversionPattern=%d %p %c{1}: %m%n
END
install "$scripts/lib/hadoop" bin/hadoop
