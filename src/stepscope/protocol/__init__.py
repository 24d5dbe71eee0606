"""What a job, its monitor and the daemons say to each other, and the memory that they share."""
