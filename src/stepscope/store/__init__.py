"""The stored formats: the control folder and the capture folder."""
