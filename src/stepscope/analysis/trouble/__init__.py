"""Why a job is stuck, dead or running out of memory."""
