"""The operator's side of the control folder. Never imported by the training process."""
