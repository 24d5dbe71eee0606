"""The one table of where the time goes. Its rows add up, and every timed finding is one of them."""
