#!/usr/bin/env bash
# Builds FOLDER/python, which runs Debian's arm64 Python on an emulated Cortex-A72 (the Pi 4's CPU)
# with placerd's aarch64 wheels. Needs Debian 12 and qemu-user-static; installs nothing.
# Usage: cortex-a72.sh VENV FOLDER
set -euo pipefail

source_folder=$(realpath "$(dirname "$0")/../..")
venv=$(realpath "$1")
mkdir -p "$2"
cd "$2"
here=$PWD

unpack_python() {
  mkdir -p apt/lists/partial apt/cache/archives/partial system/proc
  : >apt/status
  local options=(
    -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o "Dir::State::Lists=$here/apt/lists" -o "Dir::State::status=$here/apt/status"
    -o "Dir::Cache=$here/apt/cache" -o Debug::NoLocking=true
  )
  apt-get "${options[@]}" update
  apt-get "${options[@]}" install --yes --download-only --no-install-recommends python3 libstdc++6
  for package in apt/cache/archives/*.deb; do dpkg --extract "$package" system; done
}

# ONNX Runtime crashes on import if this file describes the host's x86.
describe_cpu() {
  for cpu in $(seq 0 $(($(getconf _NPROCESSORS_CONF) - 1))); do
    printf '%s\t: %s\n' processor "$cpu" Features 'fp asimd evtstrm crc32 cpuid' \
      'CPU implementer' 0x41 'CPU architecture' 8 'CPU variant' 0x0 'CPU part' 0xd08 'CPU revision' 3
    echo
  done >system/proc/cpuinfo
}

install_placerd() {
  "$venv/bin/python" -c 'import sys, tomllib
project = tomllib.load(sys.stdin.buffer)["project"]
print(*project["dependencies"], *project["optional-dependencies"]["openvino"], sep="\n")' \
    <"$source_folder/pyproject.toml" >requirements.txt
  rm -rf site
  "$venv/bin/pip" install --quiet --target site --only-binary=:all: --python-version 3.11 \
    --platform=manylinux{_2_35,_2_28,2014}_aarch64 --requirement requirements.txt
  mkdir site/placerd
  for marker in "$source_folder"/*/py.typed; do ln -s "$(dirname "$marker")" site/placerd/; done
  cp -r "$venv"/lib/python*/site-packages/placerd-*.dist-info site/
}

# With -0, sys.executable is this script, so the daemon's children are emulated too.
write_launcher() {
  cat >python <<LAUNCHER
#!/bin/sh
export PYTHONHOME='$here/system/usr' PYTHONPATH='$here/site' QEMU_CPU=\${QEMU_CPU:-cortex-a72}
exec qemu-aarch64-static -L '$here/system' -0 "\$0" '$here/system/usr/bin/python3.11' "\$@"
LAUNCHER
  chmod +x python
}

unpack_python
describe_cpu
install_placerd
write_launcher
