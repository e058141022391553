#!/bin/sh
while [ $# -gt 0 ]; do
    case $1 in -u | -g) shift 2 ;; -*) shift ;; *) break ;; esac
done
exec env "$@"
