"""Scenarios that are played against both servers, and how their replies may differ."""
