#!/usr/bin/env bash
# Sets up conda-forge's Python of the ABI that is given second, such as cp315 or cp314t. It needs micromamba.
source "$(dirname "$0")/common.sh"
abi=${2:?give an ABI} home=$folder/home
minor=${abi#cp3}

micromamba create -q -y --no-pyc -p "$home" -c conda-forge "python=3.${minor%t}.*=*_$abi" pip
"$home/bin/python" -m pip install -q --no-compile --only-binary=:all: -r "$project/requirements/newest-python.txt" -e "$project"
write_launcher <<END
exec "$home/bin/python" "\$@"
END
