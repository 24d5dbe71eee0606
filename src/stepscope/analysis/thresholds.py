"""The numbers that decide whether something is a finding. Shares are of a step, unless stated."""

# The test.

# The chance that one report, or one `diff`, calls a difference real that is none.
FALSE_ALARMS = 0.01
# The chance that an interval misses, or that a line in the tables of `diff` is only noise.
MISSES = 0.05
# Neighbouring steps rise and fall together, so the noise is that between this many stretches.
STRETCHES = 8
# So few tell little of their own correlation, which is taken to lie between these.
CORRELATION = 0.25, 0.6

# Costs.

# A cost is a finding from this share on, if its interval stays above half of that.
COST = 0.07
SHORTEST_COST_US = 200
# Any model spends this long in Python, between its operators.
SHORTEST_PYTHON_IN_A_MODEL_US = 2000
# Many small things in the loop, together.
SMALL_THINGS = 0.35
# Of the time since start-up. Until it outlasts training, an evaluation is ordinary.
EVALUATION = 0.5
# Only a wait for a core that is this long is told.
NO_CORE = 0.25
# A smaller row is joined with its like, and a smaller saving is a note.
SMALLEST_ROW = 0.02
FEWEST_SAMPLES = 20
# A saving that is worked out from a trace or a replay is taken to be off by this much of itself.
ESTIMATE_ERROR = 0.25

# What a trace or a recorded setting must show, by kind. Most of these lie within the model's own
# compute, where the saving is an estimate.
FROM_A_TRACE = {
    "ai_cpu": 0.01,
    "bandwidth_contention": 0.05,
    "costly_dtype": 0.15,
    "data_loading": 0.10,
    "debug_mode": 0.10,
    "dense_embedding": 0.25,
    "device_work": COST,
    "driver_calls": 0.10,
    "exposed_communication": 0.15,
    "float32_products": 0.15,
    "format_conversion": 0.01,
    "fusable_operators": 0.03,
    "garbage_collection": 0.05,
    "graph_break": 0.10,
    "host_sync": 0.10,
    "indexing_gradients": 0.10,
    "launch_bound": 0.20,
    "misaligned_packets": 0.05,
    "misaligned_shapes": 0.05,
    "operator_compilation": 0.10,
    "recompilation": 0.02,
    "retransmission": 0.05,
    "slow_kernel": 0.05,
    "slow_operator": 0.10,
    "small_collectives": 0.10,
    "small_operators": 0.20,
    "small_packets": 0.05,
    "straggler": 0.05,
    "sync_batch_norm": 0.10,
    "unfused_optimizer": 0.10,
}

# Of a trace: one gap in the device's work is told from this share on.
LONG_GAP = 0.2
# A part of the start-up is a finding from this share of the run on, if it takes this long.
START_UP, START_UP_S = 0.25, 5.0
# No first step accumulates more.
FIRST_BATCHES = 64

# Pauses.

# Of its time: this much lies in long steps.
PAUSE = 0.75
# Long steps that are at least this share of all steps are part of the job's rhythm.
KEEPS_COMING = 1 / 16
# In a stall, steps take this many times as long as the ordinary ones around them.
STALL = 3

# Regressions.

# A change of pace has this factor. It holds for this many steps, and this long or a tenth of a run.
PACE_FACTOR, PACE_STEPS, PACE_S = 1.2, 15, 10.0
# However young the run is.
SHORTEST_PACE_S = 2.0
# A CPU that is shared, or whose clock follows its heat, swings by up to this factor.
LARGEST_SWING = 1.9
# Such a swing slows one part of a step by up to this factor more than the rest.
UNEVEN_SWING = 1.4
# Of a slowdown: a part that is its cause has this much.
CAUSE = 0.4
# With this many samples, the present pace speaks for itself.
SAMPLES_OF_A_PACE = 100
# Of the time for which a thread is ready: with this much more waiting, the machine's load is new.
NEW_LOAD = 0.05
# A step does more from the first factor on, and the same up to the second.
MORE_WORK, SAME_WORK = 1.15, 1.05
# Of a device's earlier clock, or of its peers'.
LOWERED_CLOCK = 0.9

# Ranks and roles.

# By the step times alone, or by a few steps, a slow rank must cost this much.
SLOW_RANK = 0.15
# Matched calls tell more exactly, with this many steps.
IMBALANCE, MANY_STEPS = 0.05, 10
MOVING_IMBALANCE, BUBBLE = 0.1, 0.2
# By totals alone, each rank of a heavy stage computes this many times as long as any other.
HEAVY_STAGE = 1.15
# Its transfers take this many times as long as those of its peers.
SLOW_LINK = 2
# Of the time. With no steps, a slow rank waits this much less than the others.
LESS_WAITING = 0.25
# What an uneven role must cost, and what a whole role must.
UNEVEN_ROLE, WHOLE_ROLE = 0.1, 0.2

# A job's numbers.

# fairseq gives up below this loss scale. From torch's first one, it takes 30 skips in a row.
COLLAPSED_SCALE = 1e-4
# A spike lies this many times the usual spread above the usual value.
SPIKE = 4
# An optimizer may wait this many steps for its first turn.
IDLE_OPTIMIZER_STEPS = 50

# `diff`.

# How much two launches of one program differ by chance: in the shares of a step's parts, in the
# host's speed, and in a device's.
LAUNCH_SHARES, LAUNCH_HOST, LAUNCH_DEVICE = 0.05, 0.25, 0.02
# Of a change of the machine's speed: how much more or less of it another part of a step may feel.
LAUNCH_UNEVEN = 0.3
