#!/bin/sh
# Usage: unpack_debian.sh FOLDER ARCHITECTURE PACKAGE...
# Unpacks Debian packages into FOLDER, with whatever they need that this system lacks.
# It needs no root, and changes nothing outside FOLDER.
set -eu
mkdir -p "$1"
folder=$(cd "$1" && pwd) architecture=$2
shift 2

work=$folder/.apt
mkdir -p "$work/lists/partial" "$work/archives/partial"
if [ "$architecture" = "$(dpkg --print-architecture)" ]; then
    cp /var/lib/dpkg/status "$work/status"
else
    : >"$work/status"
fi
private_apt() {
    apt-get -qq -o APT::Architecture="$architecture" -o APT::Architectures="$architecture" \
        -o Dir::State::lists="$work/lists" -o Dir::State::status="$work/status" \
        -o Dir::Cache="$work" -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)" "$@"
}
private_apt update
private_apt install --download-only --no-install-recommends --reinstall "$@" >/dev/null
for package in "$work"/archives/*.deb; do
    dpkg --extract "$package" "$folder"
done
rm -r "$work"
