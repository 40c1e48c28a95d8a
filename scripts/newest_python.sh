#!/bin/sh
# Print the newest Python on the PATH or in pyenv that jax_infer can be installed in.
# With an argument such as 3.12, print the newest of that series.

# Not a pre-release, a free-threaded build or another interpreter: wheels are missing for those.
probe='
import ensurepip, sys, sysconfig, venv
version = "%d.%d.%d" % sys.version_info[:3]
if (
    sys.version_info >= (3, 11)
    and version.startswith(sys.argv[1] + ".")
    and (sys.implementation.name, sys.version_info.releaselevel) == ("cpython", "final")
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
):
    print(version, sys.executable)
'

candidates() {
    echo "$PATH" | tr ':' '\n' | while read -r folder; do
        printf '%s\n' "$folder"/python "$folder"/python3 "$folder"/python3.[0-9][0-9]
    done
    printf '%s\n' "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin/python3
}

candidates | while read -r python; do
    [ -x "$python" ] && "$python" -c "$probe" "${1:-3}" 2>/dev/null </dev/null
done | sort -t . -k 2,2n -k 3,3n | tail -n 1 | cut -d ' ' -f 2-
