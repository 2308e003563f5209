# shellcheck shell=bash
# Sourced by the checks that install runfold as a user would: outside the checkout, and without its lock file.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$(mktemp -d)

# Prints the wheel's path. uv builds it from the sdist, so that is checked too.
build_wheel() {
    uv build --quiet --out-dir "$work/dist" "$checkout" && echo "$work"/dist/*.whl
}

# install_into NAME REQUIREMENT: the command is then $work/NAME/bin/runfold.
install_into() {
    uv venv --quiet --no-project --python "$checkout/.venv/bin/python" "$work/$1" &&
        uv --directory "$work" pip install --quiet --python "$work/$1/bin/python" "$2"
}
