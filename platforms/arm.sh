#!/usr/bin/env bash
# Sets up Debian's Python for 64-bit Arm, under qemu's emulation of a Neoverse N1.
# Further arguments name the packages to install, in place of torch and all that the tests need.
source "$(dirname "$0")/common.sh"
system=$folder/system packages=("${@:2}")
# PyPI's torch for Arm does not load without the 3 GB of CUDA libraries that it depends on.
((${#packages[@]})) || packages=(-r "$project/requirements/platforms.txt" "${torch_packages[@]}")
need_command qemu-aarch64 qemu-user

# apt keeps its state in the folder, so that this machine gains no second architecture.
mkdir -p "$folder"/apt/{lists,archives}/partial "$system/proc"
touch "$folder/apt/status"
apt=(apt-get -qq -y -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root)
apt+=(-o "Dir::State=$folder/apt" -o "Dir::State::status=$folder/apt/status" -o "Dir::Cache=$folder/apt")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6 libgomp1
find "$folder/apt/archives" -name '*.deb' -exec dpkg-deb --extract {} "$system" ';'
rm -r "$folder/apt"
version=$(readlink "$system/usr/bin/python3")

install_wheels --python-version "${version#python}" --platform=manylinux{_2_{17..28},2014}_aarch64 "${packages[@]}"
mkdir -p "$system/usr/lib/python3/dist-packages"
printf '%s\n' "$folder/packages" "$project/src" >"$system/usr/lib/python3/dist-packages/maskless.pth"

# Older releases of qemu show the host's processors, which torch and LLVM cannot make sense of.
for number in $(seq 0 $(($(nproc) - 1))); do
    echo "processor	: $number"
    echo "Features	: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp"
    printf 'CPU %s\n' 'implementer	: 0x41' 'architecture: 8' 'variant	: 0x3' 'part	: 0xd0c' 'revision	: 1'
    echo
done >"$system/proc/cpuinfo"

# The launcher gives itself as the program's name, so that `sys.executable` can start further processes.
write_launcher <<END
PYTHONHOME="$system/usr" exec qemu-aarch64 -cpu neoverse-n1 -L "$system" -0 "$folder/python" "$system/usr/bin/$version" "\$@"
END
