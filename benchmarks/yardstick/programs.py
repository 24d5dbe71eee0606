"""The drivers, and the runs that are recorded of each."""

import ast
from pathlib import Path

HERE = Path(__file__).parent.absolute()
SHARES = (0.1, 0.2, 0.4)
HEALTHY = ("healthy-1", "healthy-2", "healthy-neighbour")
# Each is a function of planted.py and where it is called, with the trait that this needs.
FAULTS = {
    "similarity before_backward": None,
    "tally after_the_update": "own_update",
    "tally in_the_loader": "loader_without_workers",
    "upload in_a_lightning_callback": "lightning",
    "histograms in_a_trainer_callback": "trainer",
    "upload after_the_update": "own_update",
    "similarity after_the_update": "own_update",
    "similarity in_a_lightning_callback": "lightning",
    "similarity in_a_trainer_callback": "trainer",
    "histograms in_a_hook": None,
    "histograms before_backward": None,
}


def described(driver):
    """Gives its `PROGRAM`, without running it."""
    statements = (each for each in ast.parse(driver.read_text()).body if type(each) is ast.Assign)
    (about,) = (each.value for each in statements if ast.unparse(each.targets[0]) == "PROGRAM")
    return {"ranks": 1, "device": "cpu", "traits": []} | ast.literal_eval(about)


def programs(part):
    return {driver: described(driver) for driver in sorted((HERE / part).glob("*.py"))}


def faults_of(path, about):
    """Gives a fault for each share. Which ones follows from the driver's name alone."""
    # Lightning calls the whole pass from within the optimizer's step.
    traits = {None, *about["traits"], *["own_update"] * ("lightning" not in about["traits"])}
    able = [fault for fault, trait in FAULTS.items() if trait in traits]
    first = sum(path.stem.encode())
    return {share: able[(first + index) % len(able)] for index, share in enumerate(SHARES)}
