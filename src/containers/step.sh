# Becomes one step of the task. Its variables come in a file, since anyone can read a process's arguments.
. /.headlet/variables
: > /.headlet/variables
echo $$ > /.headlet/step
# The engine closes a step's own output when its first process ends, and others may have more to say.
[ -t 1 ] || exec >/proc/1/fd/1 2>&1
# After Ctrl-S the step would block at its next print, and the worker cannot reach this terminal to undo that.
[ ! -t 0 ] || stty stop undef 2>/dev/null
if [ -s /.headlet/script ] && ! command -v bash >/dev/null; then exec sh /.headlet/script; fi
exec "$@"
