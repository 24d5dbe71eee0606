"""What people do to many jobs: list, alert, export and clean."""
