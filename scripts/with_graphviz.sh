#!/bin/sh
# Usage: with_graphviz.sh PYTHON ARGUMENT...
# Runs a virtual environment's Python. pygraphviz's wheel needs a few libraries and a font, which a
# minimal Debian lacks. There they are unpacked into the environment, which takes no root.
set -eu
system=$(cd "$(dirname "$1")/.." && pwd)/system

lacks_libraries() {
    command -v apt-get >/dev/null &&
        "$1" -c "import importlib.util as u; raise SystemExit(not u.find_spec('pygraphviz'))" &&
        ! "$1" -c "import pygraphviz" 2>/dev/null
}
if [ ! -d "$system" ] && lacks_libraries "$1"; then
    echo "This system lacks libraries that Graphviz needs. Unpacking Debian's into $system."
    sh "$(dirname "$0")/unpack_debian.sh" "$system.part" "$(dpkg --print-architecture)" \
        libglib2.0-0 libexpat1 libx11-6 libxext6 libxrender1 fonts-dejavu-core &&
        mv "$system.part" "$system"
fi
if [ -d "$system" ]; then
    for libraries in "$system"/usr/lib/*-linux-* "$system"/lib/*-linux-*; do
        LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    done
    export LD_LIBRARY_PATH XDG_DATA_HOME="$system/usr/share"
fi
exec "$@"
