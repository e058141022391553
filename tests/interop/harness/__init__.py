"""What the interop suites share: a head node, SkyPilot's two ways to reach it, job programs, and Ray."""

from harness import isolation

# Here, so that it comes before any module of the harness imports SkyPilot.
isolation.require()
