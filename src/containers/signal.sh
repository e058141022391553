# Sends the signal $1 to the step's group, or to its program: what the shells around it run.
read -r step < /.headlet/step

field() {
    while read -r key value; do
        if [ "$key" = "$2:" ]; then echo "$value"; return; fi
    done < "/proc/$1/status"
} 2>/dev/null

# Each process as PID:PARENT.
for folder in /proc/[0-9]*; do all="$all ${folder#/proc/}:$(field "${folder#/proc/}" PPid)"; done

children() {
    for pair in $all; do [ "${pair#*:}" != "$1" ] || echo "${pair%:*}"; done
}

# The step's group may have no id in here, and then bash leaves it. So this goes by the session.
group() {
    [ "$(field "$1" NSsid)" = "$(field "$step" NSsid)" ] || return
    echo "$1"
    for child in $(children "$1"); do group "$child"; done
}

program() {
    found=
    case $(field "$1" Name) in "" | tee | cat | grep | sed | awk | sleep) return ;; esac
    for shell in /bin/sh /bin/bash /usr/bin/bash; do
        if [ "/proc/$1/exe" -ef "$shell" ]; then found=$(for child in $(children "$1"); do program "$child"; done); fi
        [ -z "$found" ] || break
    done
    echo "${found:-$1}"
}

if [ "$2" = group ]; then pids=$(group "$step"); else pids=$(program "$step"); fi
kill "-$1" ${pids:-$step}
