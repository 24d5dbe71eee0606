"""For people who do edit their code: timers, action profilers and a one-shot profile."""
