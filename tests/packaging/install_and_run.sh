#!/bin/sh
# Builds the last commit with `make dist`. Then it installs that in each way that users have, into a
# new environment outside the checkout, and runs the demo there.
set -eu
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

checkout=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# Takes the requirement, the compiler, and what the passes over weights must then run in.
install_and_run() {
    echo "== $1, with CC=$2"
    venv/bin/pip uninstall --quiet --yes kuberefit
    CC=$2 venv/bin/pip install --quiet --no-cache-dir --no-compile "$1"
    venv/bin/python -c 'import kuberefit, kuberefit_operator; assert "/venv/" in kuberefit.__file__'
    venv/bin/kubectl-refit --help >/dev/null
    CC=$2 venv/bin/kuberefit demo >demo.txt
    tail -n 25 demo.txt
    grep -q "passes ran in $3" demo.txt
}

git clone --quiet "$checkout" source
make -C source dist PYTHON="$PYTHON"
cp -r source/dist .
tar -tzf dist/kuberefit-*[0-9].tgz kuberefit/files/refitjobs.yaml

"$PYTHON" -m venv venv
venv/bin/pip install --quiet --no-compile "$TORCH"
wheel=$(echo "$scratch"/dist/*.whl)
sdist=$(echo "$scratch"/dist/*.tar.gz)
url="kuberefit[demo] @ git+file://localhost$scratch/source"

install_and_run "${wheel}[demo]" false C
install_and_run "${sdist}[demo]" cc C
install_and_run "$url" cc C
install_and_run "$url" false NumPy
