"""Tells Snakemake how a job stands, so that it also hears of one that was killed."""

import sys

import headlet

status = headlet.Job(int(sys.argv[1])).status()
print("success" if status.succeeded else "failed" if status.is_final else "running")
