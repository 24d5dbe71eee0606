"""The processes of a job that run no model. They have no agent, and are watched from outside."""
