"""The verdict on a whole run, from its step log and its run logs."""
