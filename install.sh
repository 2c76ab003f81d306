#!/usr/bin/env bash
# Installs or upgrades placerd from this folder: a new venv, then `placerd install`.
[ -n "${BASH_VERSION:-}" ] || exec bash "$0" "$@" # Started as `sh install.sh`.
set -euo pipefail

usage() {
  cat <<'END'
Usage: sudo ./install.sh [OPTIONS]
       sudo ./install.sh --rollback

  --lean                     Leave out torch, which only learning on this board needs.
  --node-id ID               This node's name.  [default: the hostname]
  --broker HOST[:PORT]       The MQTT broker, to join a cluster.
  --mqtt-username NAME       The login at the broker.
  --mqtt-password-file FILE  Holds that login's password.
  --key-file FILE            The cluster's key.  [default: a new one]
  --model FILE               An ONNX model for this node to run.
  --camera                   Let the service open the video devices.
  --no-start                 Enable the service, but do not start it now.
  --rollback                 Undo the last upgrade. It needs no network.

It asks no questions. Run again, it upgrades, and keeps the config, the key and what was learned.
If the new version does not become ready, it goes back to the old one.
END
}

say() { echo "install.sh: $*" >&2 || true; }
fail() { say "$1"; exit "${2:-1}"; }

# Mistakes are caught here too, so that nobody waits for the downloads to hear of one.
lean=false
rollback=false
options=()
while [ $# -gt 0 ]; do
  case $1 in --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;; esac
  case $1 in
    -h | --help) usage; exit ;;
    --lean) lean=true ;;
    --rollback) rollback=true ;;
    --camera | --no-start) options+=("$1") ;;
    --node-id | --broker | --mqtt-username | --mqtt-password-file | --key-file | --model)
      # An empty variable, unquoted, would make the next option this one's value.
      [[ $# -gt 1 && $2 != --* ]] || fail "$1 needs a value." 2
      case $1 in
        *-file | --model) [[ -e $2 && ! -d $2 ]] || fail "$1: there is no file $2." 2 ;;
        --broker) [[ $2 != *[/@]* ]] || fail "$1 takes HOST or HOST:PORT, not a URL." 2 ;;
      esac
      options+=("$1=$2")
      shift ;;
    *) fail "unknown option $1; see --help." 2 ;;
  esac
  shift
done
if $rollback && [ ${#options[@]} -gt 0 ]; then fail "--rollback takes no other options." 2; fi

[ "$(id -u)" -eq 0 ] || fail "this changes the system, so it needs root. Run it again with sudo."
# A 32-bit Raspberry Pi OS often runs a 64-bit kernel, so uname cannot tell.
[ "$(getconf LONG_BIT)" -eq 64 ] || fail "ONNX Runtime needs a 64-bit operating system."

# The system's own Python: one under someone's home would be out of the service's reach.
python=${PYTHON:-/usr/bin/python3}
here=$(dirname "$(readlink -f "$0")")
# Carry on if the terminal goes away: it may be an SSH session on Wi-Fi.
trap '' HUP PIPE
# With a trap, bash lets the running command finish undoing its work before it cleans up.
trap 'exit 130' INT TERM

# One at a time, since each removes the venvs that it does not know.
umask 077
exec 9>/run/placerd-install.sh.lock
umask 022
flock --nonblock 9 || fail "another install.sh is running. Wait for it to end."

if $rollback; then exec "$python" -I "$here/admin/rollback.py"; fi

if ! "$python" -c 'import ensurepip' 2>/dev/null; then
  command -v apt-get >/dev/null || fail "install Python 3.11 or later, with its venv module."
  say "installing python3-venv"
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends python3-venv
fi
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
  fail "placerd needs Python 3.11 or later, and $python is older."

mkdir -p /opt/placerd
venv=$(mktemp -d "/opt/placerd/venv-$(date +%Y%m%d)-XXXX")
chmod 755 "$venv"
# Not /tmp, which may be a small RAM disk.
TMPDIR=$(mktemp -d /var/tmp/placerd-XXXXXX)
export TMPDIR
export ORT_DISABLE_TELEMETRY=1

clean_up() {
  rm -rf "$TMPDIR"
  [ "$(readlink /usr/local/bin/placerd)" = "$venv/bin/placerd" ] || rm -rf "$venv"
}
trap clean_up EXIT

pip() { "$venv/bin/python" -I -m pip --quiet --no-input --disable-pip-version-check "$@"; }

install_torch() {
  if [ "$(uname -m)" = aarch64 ]; then
    # PyPI's last build that has no CUDA and is not known to crash on a Pi 3 or 4.
    pip install --constraint "$here/constraints.txt" 'torch==2.9.1'
  else
    pip install --index-url https://download.pytorch.org/whl/cpu 'torch==2.13.0+cpu'
  fi
}

# A wheel built for a newer CPU dies of an illegal instruction, so really compute with it.
torch_works() {
  "$venv/bin/python" -I -c 'import torch; torch.nn.Linear(8, 8)(torch.ones(4, 8)).sum().backward()'
}

openvino_works() {
  "$venv/bin/python" -I -c 'from placerd.pipeline.engines import openvino; openvino.try_out()'
}

say "installing placerd into $venv"
"$python" -m venv "$venv"
# From a copy, or the build would leave root's files in this folder.
mkdir "$TMPDIR/source"
tar -C "$here" --anchored --exclude='./.?*' --exclude=./build \
  --exclude='./*.egg-info' --exclude='*.onnx' -cf - . | tar -C "$TMPDIR/source" -xf -
# Only tested versions, also of the build's own tool: pip would give an isolated build the newest.
tested=(--only-binary :all: --constraint "$TMPDIR/source/constraints.txt")
pip install "${tested[@]}" setuptools
pip install "${tested[@]}" --no-build-isolation "$TMPDIR/source[serve,video]"
"$venv/bin/python" -I -c 'import onnxruntime' || fail "ONNX Runtime does not run on this CPU."

say "installing OpenVINO"
if ! { pip install "${tested[@]}" openvino && openvino_works; }; then
  pip uninstall --yes openvino openvino-telemetry
  say "found no OpenVINO that runs on this CPU. Models will run on ONNX Runtime."
fi

if ! $lean; then
  say "installing torch; --lean does without"
  if ! { install_torch && torch_works; }; then
    pip uninstall --yes torch
    say "found no torch that runs on this CPU. Everything works without it but agent.learn."
  fi
fi

"$venv/bin/placerd" install "${options[@]}"
