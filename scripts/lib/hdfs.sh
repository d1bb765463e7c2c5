# shellcheck shell=bash disable=SC2154
# The parts that an HDFS cluster is put together from. The caller sets $dir, the cluster's folder.

hadoop=${HADOOP_PREFIX:-$("$(dirname "${BASH_SOURCE[0]}")/../need" hadoop)}/bin/hadoop
servers=()

# site FILE KEY=VALUE...: writes a configuration file. Of two equal keys the later wins.
site() {
  local pair
  mkdir -p "$(dirname "$1")"
  {
    echo '<configuration>'
    for pair in "${@:2}"; do
      echo "  <property><name>${pair%%=*}</name><value>${pair#*=}</value></property>"
    done
    echo '</configuration>'
  } >"$1"
}

# start NAME ARGS...: runs `hadoop ARGS...` until this script ends. It leaves $dir/NAME.{log,pid}.
start() {
  HADOOP_OPTS="${HADOOP_OPTS:-} -Dlog.level=INFO" "$hadoop" "${@:2}" >"$dir/$1.log" 2>&1 </dev/null &
  servers+=($!)
  echo $! >"$dir/$1.pid"
}

# await NAME PATTERN: waits for a line in a server's log, as long as every server lives.
await() {
  local pid deadline=$((SECONDS + 180))
  until grep -qsE "$2" "$dir/$1.log"; do
    for pid in "${servers[@]}"; do
      kill -0 "$pid" 2>/dev/null || deadline=0
    done
    if [ $SECONDS -ge $deadline ]; then
      tail -n 20 "$dir"/*.log >&2
      echo "hdfs: $1 did not come up; the logs are in $dir" >&2
      exit 1
    fi
    sleep 0.2
  done
}

# HDFS journals what it has acknowledged, so it needs no orderly shutdown.
stop_servers() {
  kill -KILL "${servers[@]}" 2>/dev/null || true
  wait "${servers[@]}" 2>/dev/null || true
}
trap stop_servers EXIT
trap 'exit 0' INT TERM
