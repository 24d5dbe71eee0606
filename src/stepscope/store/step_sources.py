"""How a status names what counts the steps. The job reads this before it loads the rest."""

BACKWARD_PASSES = "backward passes (no optimizer steps)"
