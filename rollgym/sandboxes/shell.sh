# Supervises one shell. Each request on standard input is "MARK TENTHS\nCOMMAND\0". The command's output goes
# straight to standard output, and then comes "MARK OUTCOME STATUS PIDS\n".
#
# It uses only builtins, so it still works when the container can start no further process.
# The names start with _, since the shell would inherit one that the image exports.

_prelude='
_save() { { declare -p; declare -f; alias -p; umask -p; printf "cd %q\n" "$PWD"; } >| "$_state"; }
_report() { _save; printf "%03d" "$1" >&62; }
_return() { return "$1"; }
trap _save EXIT
trap exit TERM
shopt -s expand_aliases
. "$_state"
'

_start() {
    coproc _CO { exec bash --noprofile --norc -s 62>&1 >/dev/null; }
    _shell=$_CO_PID
    exec 60<&"${_CO[0]}" 61>&"${_CO[1]}"
    printf '_state=%q\n%s\n' "$_state" "$_prelude" >&61
}

# Whether the command started this process. A server from an earlier command may start its own meanwhile.
_is_new() {
    local pid=$1 stat
    [[ $_before != *"/$pid "* ]] || return 1
    while ((pid)) && [[ $_before != *"/$pid "* ]]; do
        read -r stat < "/proc/$pid/stat" || return 1
        stat=${stat##*) ? }
        pid=${stat%% *}
    done
    ((pid == _shell || pid == 1))
}

# All are stopped first, or a program that forks could outrun the list.
_kill_new() {
    local path doomed=()
    kill -STOP -1
    for path in /proc/[0-9]*; do
        _is_new "${path#/proc/}" && doomed+=("${path#/proc/}")
    done
    kill -KILL "${doomed[@]}"
    kill "-$1" "$_shell"
    kill -CONT -1
}

_interrupt() {
    _kill_new TERM
    for _ in 1 2 3 4 5 6 7 8 9 10; do
        kill -0 "$_shell" && read -r -t 0.1 -u 60
    done
    _kill_new KILL
    wait -f "$_shell" || wait "$_shell"
    _shell=
}

_await() {
    local part give_up=$((SECONDS + _tenths / 10 + 2))
    _outcome=done _status=
    while ((${#_status} < 3)); do
        IFS= read -r -N $((3 - ${#_status})) -t 0.1 -u 60 part
        local failure=$?
        _status+=$part
        if ((failure == 1)) || { ((failure)) && ! kill -0 "$_shell"; }; then
            wait "$_shell"
            _outcome=exited _status=$? _shell=
            return
        elif ((failure && (--_tenths <= 0 || SECONDS > give_up))); then
            _outcome=timeout _status=0
            _interrupt
            return
        fi
    done
}

_serve() {
    _state=$1 _shell=
    exec 63>&1 2>/dev/null
    # Job control gives the shell its own process group, and lets its commands be interrupted.
    set -m
    trap : PIPE
    while read -r _mark _tenths && IFS= read -r -d '' _command; do
        kill -0 "$_shell" || _start
        printf -v _before '%s ' /proc/[0-9]*
        printf '_return %d && :; builtin eval -- %q </dev/null >&63 2>&1 62>&- 63>&-; _report $?\n' \
            "$((10#${_status:-0}))" "$_command" >&61
        _await
        printf '%s %s %s %s\n' "$_mark" "$_outcome" "$_status" "$$ $_shell"
    done
    exit
}
