"""A restless neighbour: in spells of up to six seconds it takes none, some or all of the cores."""

import os
import random
import time

import numpy as np

CORES, began, parent = len(os.sched_getaffinity(0)), time.time(), os.getppid()
seed, first = os.getpid(), os.getpid()
number = next((n for n in range(1, CORES + 2) if os.fork() == 0), 0)
chance, ends, large = random.Random(seed), began, np.ones(4_000_000)
while os.getppid() == (first if number else parent):
    if time.time() > ends:
        ends, busy = ends + chance.uniform(0.5, 6), chance.choice([0, 0, 1, CORES, CORES + 2])
    if number < busy:
        large += 1
    else:
        time.sleep(0.02)
