"""Reads the stack samples beside a trace of ours."""

from pathlib import Path

from stepscope.analysis.model.profile import Profile, share_in
from stepscope.errors import StepscopeError, describe
from stepscope.store import samples


def read_profile(path: Path, notes: list[str]) -> Profile | None:
    """None if there are none to use. Adds to `notes` what the report should say of them."""
    if not path.exists():
        return None
    try:
        profile = Profile(samples.read(path))
    except (OSError, StepscopeError) as error:
        notes.append(f"The stack samples are left out: {describe(error).rstrip('.')}.")
        return None
    if not profile.step_us:
        return None
    if modes := profile.settings.debug_modes:
        notes.append(f"The job runs with {', '.join(modes)}, which can slow every step.")
    cpu = profile.plain_period.cpu
    if cpu.stolen and (stolen := cpu.stolen / (cpu.stolen + (cpu.cores_busy or 0))) > 0.2:
        notes.append(
            f"This virtual machine's host kept {stolen:.0%} of the cores' working time from it "
            "(steal time), which slows all that computes."
        )
    if share_in(profile.samples, samples.State.UNKNOWN) > 0.1:
        notes.append("This system does not tell whether a thread runs or is blocked.")
    return profile
