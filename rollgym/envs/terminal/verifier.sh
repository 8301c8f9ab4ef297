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

# Whether the process of the last `_stat` is named in $1, or descends from one that is.
_is_among() {
    local _parent=$_parent _name=$_name _group _ended
    until [[ " $1 " == *" $_name "* ]]; do
        [[ $1 ]] && ((_parent > 1)) && _stat "$_parent" || return 1
    done
}

# Lists the processes, but for this script's own, and the services named in $1 with their descendants.
_others() {
    local path own_group own=" " pid=$$
    _stat $$
    own_group=$_group
    while ((pid)) && _stat "$pid"; do
        own+="$_name " pid=$_parent
    done
    _names=() _pids=() _running=()
    for path in /proc/[0-9]*; do
        pid=${path#/proc/}
        _stat "$pid" && ((pid != 1 && _group != own_group)) && [[ $own != *" $_name "* ]] || continue
        _is_among "$1" && continue
        _names+=("$_name") _pids+=("$pid")
        [[ $_ended ]] || _running+=("$pid")
    done
}

_survey() {
    _report uid "$EUID"
    ((EUID == 0)) || return
    type -P tar > /dev/null || return
    mkdir -p /logs/{agent,artifacts,verifier} && chmod 777 /logs/{agent,artifacts,verifier}
    _others ""
    _report services "${_names[*]}"
    [[ ! -d /tests ]] || _report tests yes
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
            return 1
        fi
    done
    kill -KILL "${_pids[@]}" 2>/dev/null
    kill -CONT -1 2>/dev/null
    return 0
}

# In a clone, takes over what a copy of the files lacks: the names of hosts, and the servers' sockets.
_adopt() {
    local path hosts
    [[ -f /proc/1/root/etc/hosts ]] && hosts=$(head -c 1000000 /proc/1/root/etc/hosts) && echo "$hosts" > /etc/hosts
    while read -r _ _ _ _ _ _ _ path; do
        [[ $path == /* && ! -S $path && -S /proc/1/root$path ]] && ln -sf "/proc/1/root$path" "$path"
    done < /proc/net/unix
    return 0
} 2>/dev/null

_prepare() {
    [[ -d /logs && ! -L /logs ]] || rm -f /logs
    # Either may be a mount, which can only be emptied.
    rm -rf /tests /logs/verifier 2>/dev/null
    mkdir -p /tests /logs/verifier && chmod 1777 /logs/verifier && tar -xpf - -C / || return
    if [[ -e /logs/verifier/reward.txt || -e /logs/verifier/reward.json ]]; then
        _report planted yes
        return 1
    fi
    _report prepared yes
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
    # Only bash's own notice tells a death by SIGKILL from an exit with 137.
    wait "$_tests" 2> "$_log.end"
    _status=$?
    [[ $_status != 137 || ! -s $_log.end ]] || _report killed yes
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
