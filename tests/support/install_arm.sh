#!/usr/bin/env bash
# For `make test-arm`: Debian's Python for Arm in $1/root, and PyPI's wheels for it in $1/wheels.
# The other arguments are the command that installs with pip.
set -euo pipefail
root=$1/root wheels=$1/wheels
shift
rm -rf "$root" "$wheels"
mkdir -p "$root"
mmdebstrap --quiet --variant=extract --arch=arm64 --include=python3,libgomp1,libstdc++6 bookworm "$root"
"$@" --target "$wheels" --no-compile --only-binary :all: --python-version 3.11 \
    --platform=manylinux{2014,_2_{17..36}}_aarch64 . pytest
rm -r "$wheels"/minipaged*  # the tests use the checkout

# torch crashes on the host's description of an x86 processor. qemu looks in the root first, so
# describe a Neoverse N1 there. Which instructions exist is still up to qemu's -cpu.
registers=$root/sys/devices/system/cpu/cpu0/regs/identification
mkdir -p "$registers" "$root/proc"
echo 0x00000000410fd0c0 >"$registers/midr_el1"
for core in $(seq 0 $(($(nproc --all) - 1))); do
    printf 'processor\t: %s\nCPU implementer\t: 0x41\nCPU architecture: 8\n' "$core"
    printf 'CPU variant\t: 0x0\nCPU part\t: 0xd0c\nCPU revision\t: 0\n\n'
done >"$root/proc/cpuinfo"
