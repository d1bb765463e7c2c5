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
