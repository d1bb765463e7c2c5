# uv, which installs every other Python environment, and a pip to read pip's settings with.
command -v python3 >/dev/null || apt_install python3
python3 -c 'import ensurepip' || apt_install python3-venv
python3 -m venv "$prefix"
"$prefix/bin/pip" install -q --no-compile 'uv>=0.8'
verify "$prefix/bin/python" -Sc ''
