"""The names of the step log and the status that the job needs too, as early as torch's import."""

BACKWARD_PASSES = "backward passes (no optimizer steps)"
DEVICE_PHASES = ("data", "forward", "backward", "optimizer", "other")
# What a line of the kind "device_steps" has a list of.
DEVICE_COLUMNS = (
    "step",
    *(f"{phase}{part}_us" for part in ("", "_busy") for phase in DEVICE_PHASES),
)
