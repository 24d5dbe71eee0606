"""What the parts that run in the job share: who the process is, its log, and its files."""
