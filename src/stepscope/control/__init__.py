"""What people do to one job through its control folder: launch, capture, ask and pack."""
