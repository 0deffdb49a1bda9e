#!/bin/sh
# Usage: make_venv.sh PYTHON FOLDER
# Makes a virtual environment with pip, even where Debian's python3-venv is not installed.
set -eu
python=$1 venv=$2

if "$python" -c "import ensurepip" 2>/dev/null || ! command -v apt-get >/dev/null; then
    exec "$python" -m venv "$venv"
fi
echo "This Python comes without pip. Unpacking Debian's into $venv."
"$python" -m venv --without-pip "$venv"
sh "$(dirname "$0")/unpack_debian.sh" "$venv/bootstrap" "$(dpkg --print-architecture)" \
    python3-pip-whl ca-certificates
if [ -z "${PIP_CERT:-}" ] && [ ! -s /etc/ssl/certs/ca-certificates.crt ]; then
    # Debian's pip trusts only the system's certificates. The pip that it installs brings its own.
    export PIP_CERT="$venv/bootstrap/certificates.pem"
    cat "$venv"/bootstrap/usr/share/ca-certificates/mozilla/*.crt >"$PIP_CERT"
fi
wheel=$(echo "$venv"/bootstrap/usr/share/python-wheels/pip-*.whl)
"$venv/bin/python" "$wheel/pip" install --quiet --ignore-installed pip
rm -r "$venv/bootstrap"
