#!/usr/bin/env bash
# Sets up conda-forge's Python for 64-bit Windows, under Wine. It needs micromamba.
source "$(dirname "$0")/common.sh"
version=3.12 home=$folder/home
need_command wine wine wine64
need_command x86_64-w64-mingw32-ld binutils-mingw-w64-x86-64

micromamba create -q -y -p "$home" --platform win-64 -c conda-forge "python=$version"
rm -f "$home/DLLs/_wmi.pyd" # It calls a function that Wine 8 lacks, and Python does without it.
target=(--python-version $version --platform win_amd64)
install_wheels "${target[@]}" -r "$project/requirements/platforms.txt"
install_wheels "${target[@]}" --no-deps "${torch_packages[@]}"
printf 'Z:%s\n' "$folder/packages" "$project/src" >"$home/Lib/site-packages/maskless.pth"

# Extensions written in Rust get their random numbers from a library that Wine 8 lacks. This one hands the call on.
printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$folder/random.def"
x86_64-w64-mingw32-ld --shared --entry 0 -o "$home/bcryptprimitives.dll" "$folder/random.def"

# Wine 8 also lacks what Intel's OpenMP needs to pin threads, and parts of the C library that conda-forge brings.
# Its own C++ runtime crashes on some of torch's exceptions.
write_launcher <<END
export WINEPREFIX="$folder/wine" WINEDEBUG=-all WINEPATH="Z:$home;Z:$home/Library/bin" KMP_AFFINITY=disabled
export WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe=;ucrtbase=n,b;vcruntime140,vcruntime140_1,msvcp140=n"
set -o pipefail
wine "$home/python.exe" "\$@" </dev/null 2>&1 | cat
END
WINEPREFIX=$folder/wine WINEDEBUG=-all WINEDLLOVERRIDES=mscoree,mshtml= wine winecfg -v win10
