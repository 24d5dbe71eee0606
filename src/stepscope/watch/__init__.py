"""The always-on step watch: what it measures, and how it tells that something is wrong."""
