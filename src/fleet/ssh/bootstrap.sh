# shellcheck shell=sh
# Runs on a host: starts the agent there, first receiving the binary if the host lacks it.
# The lines are joined and single-quoted for a login shell of any family, so they hold no single
# quote, backslash or exclamation mark. Whatever varies arrives on stdin.
IFS= read -r dir && read -r state mode || exit;
[ -d "$dir/$state" ] || [ "$mode" = create ] || { echo @trainit absent; exit; };
echo "@trainit system $(uname -sm)";
read -r name size || exit;
made=0; up=$dir;
until [ -d "$up" ]; do made=$((made + 1)); up=$(dirname "$up"); done;
mkdir -p "$dir" && cd "$dir" || exit;
bin=./$state/$name;
if [ -x "$bin" ]; then :; else
  (umask 077 && mkdir -p "$state") || exit;
  [ "$made" = 0 ] || : >"$state/made-$made";
  echo @trainit upload;
  if head -c "$size" >"$bin.$$" && [ "$(wc -c <"$bin.$$")" -eq "$size" ];
  then chmod 700 "$bin.$$" && mv -f "$bin.$$" "$bin";
  else rm -f "$bin.$$"; exit 1;
  fi;
fi;
exec "$bin" __fleet agent "$state"
