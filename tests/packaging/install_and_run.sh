#!/bin/sh
# Installs the last commit as a wheel, and then from a git URL, each into a new environment outside
# the checkout, and runs the demo there.
set -eu
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

checkout=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

install_and_run() {
    echo "== $1"
    "$PYTHON" -m venv --clear venv
    venv/bin/pip install --quiet "$TORCH"
    venv/bin/pip install --quiet "$1"
    venv/bin/python -c 'import kuberefit, kuberefit_operator; assert "/venv/" in kuberefit.__file__'
    venv/bin/kubectl-refit --help >/dev/null
    venv/bin/kuberefit demo
}

git clone --quiet "$checkout" source
"$PYTHON" -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
wheel=$(echo "$scratch"/dist/*.whl)

install_and_run "${wheel}[demo]"
install_and_run "kuberefit[demo] @ git+file://localhost$scratch/source"
