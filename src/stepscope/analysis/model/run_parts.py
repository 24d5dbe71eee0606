"""The names of those parts of a run that are not named by a function."""

START_UP, COMPILATION, TRAINING, PROFILING = "start-up", "compilation", "training", "profiling"
STALLED, OTHER_ROLES = "stalled", "waiting for other roles"
IDLE = "idle"
