#!/usr/bin/env bash
# Runs a Windows program, such as `python`, in the folder $1 that install.sh has filled.
set -euo pipefail
folder=$(realpath "$1")
shift
export WINEPREFIX=$folder/prefix WINEDEBUG=-all
export WINEPATH="Z:$folder/python;Z:$folder/python/Library/bin"
# Microsoft's runtime libraries, and not Wine's stand-ins for them.
WINEDLLOVERRIDES=ucrtbase,vcruntime140,vcruntime140_1,vcomp140,concrt140
WINEDLLOVERRIDES+=",msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait=n,b"
# Wine must not download Mono and Gecko, look for printers, add to menus, or wait in its debugger.
export WINEDLLOVERRIDES+=";mscoree,mshtml,winspool.drv,winemenubuilder.exe,winedbg.exe="
unset DISPLAY WAYLAND_DISPLAY
export DBUS_SYSTEM_BUS_ADDRESS=disabled:  # or it asks the system for its disks
export KMP_AFFINITY=disabled  # torch's OpenMP cannot read Wine's list of processors

# File names need UTF-8 on this side. Python still gets cp1252, as most Windows users do.
export LC_ALL=C.UTF-8
unset PYTHONUTF8 PYTHONIOENCODING
export PYTHONPATH="Z:$PWD;Z:$PWD/kernels" NUMBA_CACHE_DIR=Z:$folder/numba HF_HUB_OFFLINE=1

# Python does not start on a stream that Wine cannot describe, such as a file. Pipes always work.
: | wine "$@" 2>&1 | cat
