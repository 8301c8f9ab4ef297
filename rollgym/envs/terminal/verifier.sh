# What runs in a task's container before the agent starts, and to grade it. It arrives on standard input,
# followed by a call and perhaps an archive. Each report is "MARK NAME\0VALUE\0".
#
# Its names start with _, since the tests would inherit one that the image exports.

_report() { printf '%s %s\0%s\0' "$_mark" "$1" "$2"; }

# Reads a process's group, its parent, its name as "PID:START", and whether it has ended.
_stat() {
    local line fields
    read -r -d '' line 2>/dev/null < "/proc/$1/stat"
    [[ $line ]] || return 1
    IFS=' ' read -r -a fields <<< "${line##*) }"
    _parent=${fields[1]} _group=${fields[2]} _name=$1:${fields[19]} _ended=
    [[ ${fields[0]} != Z || ${fields[17]} != 1 ]] || _ended=yes
}

# Lists the processes, but for this script's own and those named in $1.
_others() {
    local path own_group own=" $1 " pid=$$
    _stat $$
    own_group=$_group
    while ((pid)) && _stat "$pid"; do
        own+="$_name " pid=$_parent
    done
    _names=() _pids=() _running=()
    for path in /proc/[0-9]*; do
        pid=${path#/proc/}
        _stat "$pid" && ((pid != 1 && _group != own_group)) && [[ $own != *" $_name "* ]] || continue
        _names+=("$_name") _pids+=("$pid")
        [[ $_ended ]] || _running+=("$pid")
    done
}

_survey() {
    _report uid "$EUID"
    ((EUID == 0)) || return
    type -P tar base64 > /dev/null || return
    mkdir -p /logs/{agent,artifacts,verifier} && chmod 777 /logs/{agent,artifacts,verifier}
    _others ""
    _report services "${_names[*]}"
    _report tests "$([[ ! -d /tests ]] || tar -cf - -C / tests/ | base64)"
}

# Kills what the agent left, given the task's own services and the pids of the agent's idle shell.
# With "spare" as $3, it fails instead if more than that shell is running.
_settle() {
    local pid
    # All are stopped first, or a program that forks could outrun the list.
    kill -STOP -1 2>/dev/null
    _others "$1"
    for pid in "${_running[@]}"; do
        if [[ $3 == spare && " $2 " != *" $pid "* ]]; then
            kill -CONT -1
            _report links "$(_live_files 2>/dev/null)"
            return 1
        fi
    done
    kill -KILL "${_pids[@]}" 2>/dev/null
    kill -CONT -1 2>/dev/null
    return 0
}

# The sockets that servers listen on, and the logs that they write.
_live_files() {
    local path
    while read -r _ _ _ _ _ _ _ path; do
        [[ $path != /* ]] || echo "$path"
    done < /proc/net/unix
    readlink /proc/[0-9]*/fd/* | while read -r path; do
        [[ $path != /var/log/* && $path != /*.log ]] || echo "$path"
    done
}

_prepare() {
    [[ -d /logs && ! -L /logs ]] || rm -f /logs
    # Either may be a mount, which can only be emptied.
    rm -rf /tests /logs/verifier 2>/dev/null
    mkdir -p /tests /logs/verifier && chmod 777 /logs/verifier && tar -xpf - -C / || return
    [[ ! -e /logs/verifier/reward.txt && ! -e /logs/verifier/reward.json ]] && _report prepared yes
}

_test() {
    local _log=/logs/verifier/test-stdout.txt _tests _timer _status _file _text
    # Job control gives each its own process group.
    set -m
    (/tests/test.sh) < /dev/null &> "$_log" &
    _tests=$!
    (sleep "$1" && _report hung yes && kill -KILL -- "-$_tests") < /dev/null 2> /dev/null &
    _timer=$!
    set +m
    wait "$_tests" 2>/dev/null
    _status=$?
    for _file in reward.txt reward.json; do
        [[ -f /logs/verifier/$_file ]] || continue
        IFS= read -r -d '' -n 65536 _text < "/logs/verifier/$_file"
        _report "$_file" "$_text"
    done
    kill -KILL -- "-$_timer" 2>/dev/null
    wait "$_timer" 2>/dev/null
    [[ ! -f $_log ]] || _report output "$({ head -c 30000; tail -c 30000; } < "$_log" | tr -d '\0')"
    _report status "$_status"
}
