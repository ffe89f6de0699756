# Each script beside this one makes FOLDER/python, which runs another platform's Python with this checkout.
set -euo pipefail
project=$(realpath "$(dirname "$0")/..")
folder=$(realpath -m "${1:?give the folder to set up}")
torch_packages=(torch==2.14.1 accelerate peft)
rm -rf "$folder"
mkdir -p "$folder"

# This needs root, unless the command is there already.
need_command() {
    local name=$1
    shift
    command -v "$name" >/dev/null || { apt-get -qq update && apt-get -qq -y install --no-install-recommends "$@"; }
}

# The arguments are pip's options for the platform, and the packages.
install_wheels() {
    "${PYTHON:-python3}" -m pip install -q --no-compile --only-binary=:all: --target "$folder/packages" "$@"
}

# The command comes from standard input.
write_launcher() {
    { echo '#!/usr/bin/env bash' && cat; } >"$folder/python"
    chmod +x "$folder/python"
}
