if [ -d "$1" ]; then mkdir -p -- "$2" && cp -RPp -- "$1/." "$2"
else mkdir -p -- "$(dirname -- "$2")" && cp -p -- "$1" "$2"; fi
