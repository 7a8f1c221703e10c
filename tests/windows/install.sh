#!/usr/bin/env bash
# For `make test-windows`: conda-forge's Python for Windows in $1/python, with PyPI's wheels for it,
# and a Wine prefix in $1/prefix. $2 is any Python of this machine, which uv needs.
set -euo pipefail
for program in wine micromamba x86_64-w64-mingw32-ld; do
    command -v "$program" >/dev/null || { echo "$program is missing: see docs/contributing.md." >&2; exit 1; }
done
folder=$(realpath -m "$1")
version=3.11  # from 3.12 on, copying a file calls a function that Wine 8 lacks
rm -rf "$folder"/{python,uv,prefix}

create() { micromamba create --yes --quiet --override-channels --channel conda-forge "$@"; }
create --prefix "$folder/python" --platform win-64 "python=$version" ucrt vc14_runtime
rm -rf "$folder/python/lib"  # pip, laid out for Linux. To Windows, this name is the same as Lib.

# pip would choose dependencies by this machine's markers: Triton, and no colorama.
create --prefix "$folder/uv" uv
"$folder/uv/bin/uv" pip install --quiet --python "$2" --no-python-downloads --only-binary :all: \
    --python-platform windows --python-version "$version" --target "$folder/python/Lib/site-packages" \
    --constraints constraints.txt --requirements pyproject.toml --extra dev

# Rust's standard library, as in tokenizers, takes random bytes from a DLL that Wine 8 lacks.
printf 'LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$folder/prng.def"
x86_64-w64-mingw32-ld --shared --entry 0 -o "$folder/python/bcryptprimitives.dll" "$folder/prng.def"

tests/windows/wine.sh "$folder" reg add 'HKCU\Software\Wine' /v Version /d win10 /f
