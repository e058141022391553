"""A cloud of namespaces for the real `sky` CLI: its image, its machines, and an operator who types the commands."""

from harness import isolation

# Here, so that it comes before any module of the harness mounts or starts anything.
isolation.require()
