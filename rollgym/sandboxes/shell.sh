# Supervises one shell. Each request on standard input is "MARK TENTHS\nCOMMAND\0". The command's output goes
# straight to standard output, and then comes "MARK OUTCOME STATUS PIDS\n".
#
# It uses only builtins, so it still works when the container can start no further process.
# The names start with _, since the shell would inherit one that the image exports.

_prelude='
_save() { { shopt -p; declare -p; declare -f; alias -p; umask -p; printf "cd %q\n" "$PWD"; } >| "$_state"; }
_report() { _save; printf "%03d" "$1" >&42; }
_return() { return "$1"; }
trap _save EXIT
shopt -s expand_aliases
set -m
. "$_state"
'

_start() {
    exec 40<&- 41>&-
    coproc _CO { exec bash --noprofile --norc -s 42>&1 >/dev/null 44<&-; }
    _shell=$_CO_PID
    exec 40<&"${_CO[0]}" 41>&"${_CO[1]}"
    printf '_state=%q\n%s\n' "$_state" "$_prelude" >&41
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

# Waits up to $1 fiftieths of a second for the other arguments' processes to be gone.
_await_end() {
    local ticks=$1
    shift
    while ((ticks--)) && kill -0 "$@"; do
        read -r -t 0.02 -u 44
    done
}

# On TERM the shell saves its state. The rest are then stopped, or a program that forks could outrun the list.
_interrupt() {
    local path doomed=()
    kill -TERM "$_shell"
    _await_end 50 "$_shell"
    kill -KILL "$_shell"
    wait "$_shell"
    kill -STOP -1
    for path in /proc/[0-9]*; do
        _is_new "${path#/proc/}" && doomed+=("${path#/proc/}")
    done
    kill -KILL "${doomed[@]}"
    kill -CONT -1
    # Until they are reaped they count against the cap on processes, and the next command could not fork.
    _await_end 250 "${doomed[@]}"
    _shell=
}

_await() {
    local part give_up=$((SECONDS + _tenths / 10 + 2))
    _outcome=done _status=
    while ((${#_status} < 3)); do
        IFS= read -r -N $((3 - ${#_status})) -t 0.1 -u 40 part
        local failure=$?
        _status+=$part
        # At the end of its reports, the shell has exited or has been replaced by `exec`.
        ((failure == 1)) && kill -0 "$_shell" && read -r -t 0.1 -u 44
        if ((failure)) && ! kill -0 "$_shell"; then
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
    # 40 and 41 lead to the shell, which reports on 42 and prints to 43. Nothing ever comes on 44.
    exec 43>&1 2>/dev/null 44<> <(:)
    # Job control gives the shell its own process group, and lets its commands be interrupted.
    set -m
    trap : PIPE
    while read -r _mark _tenths && IFS= read -r -d '' _command; do
        [[ $_shell ]] && kill -0 "$_shell" || _start
        printf -v _before '%s ' /proc/[0-9]*
        printf '_return %d && :; builtin eval -- %q </dev/null >&43 2>&1 42>&- 43>&-; _report $?\n' \
            "$((10#${_status:-0}))" "$_command" >&41
        _await
        printf '%s %s %s %s\n' "$_mark" "$_outcome" "$_status" "$$ $_shell"
    done
    exit
}
