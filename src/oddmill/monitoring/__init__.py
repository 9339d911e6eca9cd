"""The prediction log, and the checks for drift and excess alarms that read it."""
