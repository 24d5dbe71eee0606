"""All that runs in the training process. It needs only the standard library and the job's torch."""
