# Sends each SIGNAL:PID that it is given, then prints what /proc shows of the container's other processes.
for order; do
    case $order in pause) sleep 0.1 ;; *) kill "-${order%:*}" "${order#*:}" ;; esac
done
read -r sleeper < /.headlet/sleeper
for folder in /proc/[0-9]*; do
    case ${folder#/proc/} in 1 | $$ | "$sleeper") continue ;; esac
    read -r line < "$folder/stat" || continue
    printf '\0\0\0\nstat\n%s\n' "$line"
    while read -r line; do case $line in ShdPnd*) echo "$line" ;; esac done < "$folder/status"
    ls -l "$folder/exe" "$folder/fd/"
    printf '\nwords\n'
    cat "$folder/cmdline"
done > /.headlet/seen
