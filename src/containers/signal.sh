# Sends the signal $1 to the step's group, or to its program: what the shells around it run in the foreground.
read -r step < /.headlet/step
if [ "$2" = group ]; then kill "-$1" "-$step"; exit; fi

below() {
    for status in /proc/[0-9]*/status; do
        while read -r key value; do
            case $key in Pid:) pid=$value ;; PPid:) [ "$value" != "$1" ] || echo "$pid"; break ;; esac
        done < "$status"
    done 2>/dev/null
}
programs() {
    read -r name < "/proc/$1/comm" || return
    case $name in
    tee | cat | grep | sed | awk | sleep) ;;
    *)
        for shell in /bin/sh /bin/bash /usr/bin/bash; do
            if [ "/proc/$1/exe" -ef "$shell" ]; then
                found=$(for child in $(below "$1"); do programs "$child"; done)
                echo "${found:-$1}"
                return
            fi
        done
        echo "$1"
        ;;
    esac
}
found=$(programs "$step")
kill "-$1" ${found:-$step}
