"""headlet's binary, and `headlet.skypilot.Plugin` for SkyPilot's API server. Installing them hooks nothing."""
