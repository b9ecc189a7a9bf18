"""The sampler's tuned constants. Changing one changes draws or verdicts, and needs a new SAMPLER_VERSION.

"Evidence" names the case or the test that a value answers. A value without it was chosen by hand, and no measurement
of its sensitivity is recorded. The constants of the C++ core are in cpp/sampler/core/thresholds.hpp.
"""

# ---- Task sizes ----
MAX_BLOCK_VALUES = 1_000_000  # inputs and outputs in one task
BLOCK_GRADIENTS = (3_000, 400_000)  # of a tiny model: enough to hide Python's overhead, few enough to lose in a crash
VALUES_PER_GRADIENT_WEIGHT = 300  # data values that cost as much as a tiny model's gradient
VALUES_PER_PARAMETER = 10  # data values that cost as much as a parameter
SOLVER_GRADIENT_WEIGHT = 300  # the factor for a program that calls a solver

# ---- Defaults, as in Stan ----
DEFAULT_INIT_RADIUS = 2.0
DEFAULT_MAX_DEPTH = 10
DEFAULT_TARGET_ACCEPT = 0.8

# ---- Kernels ----
NUTS_PROBABILITY = 0.15  # of an HMC kernel's transitions; HMC alone does not reach far into heavy tails
LAPLACE_MAX_STEP_SIZE = 0.9  # under a mode's Hessian, NUTS takes the smaller of this step
LAPLACE_STEP_SIZE_FACTOR = 1.3  # and this times dimension^(-1/4)
LAPLACE_TRAJECTORY_TIME = 4  # assumed of such a NUTS trajectory
QUARTER_PERIOD_TIME = 1.7  # a little over pi / 2, which offsets the autocorrelation from rejections
QUARTER_PERIOD_NUTS_TIME = 1.9  # it takes as many steps as NUTS needs for this time
MAX_QUARTER_PERIOD_STEPS = 1024  # Evidence: an overflowing density adapts to a step size near 1e-30

# ---- Modes ----
MAX_MODE_COUNT = 12
MIN_CHAIN_DRAWS = 20  # for a warm-up chain's moments to be used
MIN_METRIC_DRAWS = 5  # per chain, for a pooled metric
MODE_SEPARATION_SDS = 3
NEGLIGIBLE_LOG_MASS = 10  # Evidence for dropping modes: the full HPV posterior has one that catches most chains
UNCONVERGED_LOG_MASS = 20  # a chain this much lower again, plus the dimension, has not reached its mode
MIN_WARMUP_FOR_MODE_SEARCH = 40
RANDOM_START_COUNTS = (8, 24)  # per task; the second round runs if the first finds several modes
# Evidence: with 8 per task, 11 of 120 seeds missed a narrow mode that holds a fifth of a two-dimensional mixture.
CHEAP_RANDOM_START_COUNTS = (32, 24)
CHEAP_GRADIENT_WEIGHT, CHEAP_DIMENSION = 2, 4  # up to which those counts are used; beyond, they outweigh warm-up
MODE_SEARCH_TASK_COUNT = 4
MAX_LOWER_MODE_GAP = 20  # plus the dimension: a lower mode may hold more mass by being wider, but hardly this much
MIN_HIGHER_MODE_GAP = 10  # plus the dimension; a chain's own mode is about dimension / 2 above its mean log density
MAX_ESCAPED_CHAINS = 2  # warm-ups that leave their initial optimum, before the search ends
MAX_MODE_WIDTH_RATIO = 100  # of an optimum's sd to the main mode's, in the estimate of its mass
CHILD_RANDOM_START_COUNT = 2  # at each upstream draw
MODE_SEARCH_INPUT_RANGE = (8, 48)  # upstream draws
MODE_SEARCH_VALUES = 2000  # within that range, upstream draws times the dimension
MULTIMODAL_SEARCH_FACTOR = 8  # times as many upstream draws, once a second mode is found
MIN_MODE_SUCCESS_RATE = 0.9  # over upstream draws, for Laplace's approximation to be used

# ---- Improper posteriors ----
IMPROPER_RANGE = 1e10  # of warm-up draws, on the unconstrained scale
IMPROPER_R_HAT = 1.2  # Evidence: chains that agree on normal(3e13, 1e12) exceed that range too
OVERFLOW_MAGNITUDE = 1e250  # one draw of a parent beyond this, or its inverse, fails the diagnostics
SATURATED_MAGNITUDE = 1e300  # Evidence: a flat density on the positive half-line has its median near 9e307
SATURATION_CHECK_DRAWS = 200
MIN_SATURATED_DRAWS = 10  # a proper prior such as gamma(0.001, 0.001) has a few

# ---- Funnels, tails and transforms ----
MIN_FUNNEL_DIMENSION = 3
MAX_PROBED_SCALES = 48  # coordinates
MAX_CANDIDATE_SCALES = 6  # coordinates
FUNNEL_PROBE_INPUTS = 8  # upstream draws. Evidence: children missed a funnel that only some upstream draws have
MIN_FUNNEL_CORRELATION = 0.12  # beyond noise, between a log scale and the log magnitudes of its group's gradients
FUNNEL_NOISE_FACTOR = 1.15  # times the largest correlation that chance gives
SCALE_MOVE_TRIAL_POINTS = 32
PARENT_MIN_JUMP_RATIO = 0.7  # a scale move's expected squared jump distance, over that of a NUTS transition
CHILD_MIN_JUMP_RATIO = 0.3  # lower, as a child's chain length is set by its slowest initial point
HEAVY_TAIL_DEVIATION_RATIO = 0.755  # mean absolute deviation over sd; a Gaussian has 0.8
MIN_RIGHT_SKEWNESS = 0.25  # plus the next times log(dimension)
RIGHT_SKEWNESS_SLOPE = 0.1
MIN_TRANSFORM_DRAWS = 160
MAX_TRANSFORM_VALUES = 120_000  # fitted to, unless that would leave too few draws

# ---- Parents ----
WARMUP_ITERATIONS = 300
LONG_WARMUP_ITERATIONS = 1000
ESCALATED_TARGET_ACCEPTS = (0.95, 0.99)
MIN_CALIBRATION_TRANSITIONS = 160  # over all chains
MIN_TRIAL_DRAWS = 600  # over all chains
TRIAL_LENGTH_RANGE = (100, 1000)  # per chain
POOR_RELATIVE_ESS = 0.05  # per draw; below it warm-up is lengthened and mode jumps are abandoned
MIN_HMC_TRIAL_RELATIVE_ESS = 0.02  # of NUTS, for HMC to be tried
HMC_RELATIVE_STEPS = 0.6  # assumed of HMC, relative to NUTS
MIN_HMC_EFFICIENCY = 0.7  # relative to NUTS; below 1 as trials are noisy and HMC is usually better
PARENT_QUARTER_PERIOD_STEPS = (1, 2, 3, 4, 6)
PARENT_QUARTER_PERIOD_MIN_STEP_SIZE = 0.45  # of NUTS
PARENT_QUARTER_PERIOD_MIN_TIME = 1.1  # that as many steps of NUTS must cover
PARENT_QUARTER_PERIOD_EXTRA_TIMES = (0.12, 0.3)  # beyond pi / 2, for one step and for several
PARENT_QUARTER_PERIOD_MIN_ACCEPT = 0.91
ACCEPT_TRIAL_LENGTH_RANGE = (16, 400)  # per chain; within it, a 200th of the draws
TARGET_RELATIVE_ESS = 0.4  # that thinning aims for, and that quarter-period HMC must reach
MIN_RELATIVE_ESS = 0.2  # below it the thinning is raised
MIN_THIN_PER_AUTOCORRELATION_TIME = 0.35
THIN_SAFETY_FACTOR = 2  # Evidence: visits to a long upper tail doubled the variance of a scale's second moment
FAST_MIXING_THIN_FACTOR = 0.9
SHORT_TRAJECTORY_STEPS = 5
ESS_SELECTION_BIAS = 2.5  # standard errors by which the smallest of many ESS estimates is too low
CHEAP_GRADIENTS_PER_DRAW = 128  # up to which nearly independent draws are worth their cost
PARENT_MAX_GRADIENTS_PER_DRAW = 4000  # by automatic thinning
MAX_THIN = 256
MAX_TRIAL_THIN = 16
MAX_THIN_GROWTH = 8
UNMIXED_R_HAT = 1.5  # no thinning helps above it
UNMIXED_MAX_DEPTH = 7  # so that such a run ends quickly
MIN_DIAGNOSED_LENGTH = 25  # draws per chain
MAX_R_HAT = 1.01  # Vehtari et al. (2021), as is the next
MIN_ESS = 400
FAILING_RELATIVE_ESS = 0.1  # a run fails below both this and MIN_ESS
MAX_DIVERGENCE_RATE = 0.1  # over sqrt(draws)

# ---- Children: the bias estimate ----
BIAS_TOLERANCE = 0.25  # the target, in MCSE units
MAX_BIAS = 1.0  # a run fails above it
ASSUMED_INITIAL_BIAS = 0.5  # in conditional sds, where the estimate shows less
ASSUMED_TAIL_BIAS = 0.15  # Evidence: chain lengths that suit the bulk left funnels and heavy tails underfilled
MAX_TAIL_SLOWDOWN = 4  # an exponential tail's, in the diffusion limit
HEAVY_TAIL_SLOWDOWN = 3  # above it a coordinate gets radial moves
GAUSSIAN_INIT_SAFETY_FACTOR = 3  # Evidence: slow upstream draws biased the salmonella and funnel_child cases
TRANSFORM_SAFETY_FACTOR = 2  # under a transform chains are this many times longer,
TRANSFORM_EXTRA_TRANSITIONS = 8  # or this many transitions longer if that is less
MAX_SCALE_RATIO = 2.5  # of a conditional to the shared metric. Evidence: 1 seed in 30 left salmonella a thin tail
TUNING_INPUTS_PER_ROOT_DRAW = 4  # so that a kind of upstream draw that all miss cannot shift a mean by its MCSE
TUNING_INPUT_RANGE = (48, 4096)
EXTREME_INPUT_COUNT = 12
MAX_RECORD_COUNT = 32  # per paired chain
MIN_BURN_IN = 3
MIN_AUTOCORRELATION = 0.01  # the floor of an estimate
NOISE_AUTOCORRELATION = 0.06  # below it, an autocorrelation has decayed,
MAX_DECAYED_AUTOCORRELATION = 0.45  # if its upper bound is below this
OUTLIER_FACTOR = 1.5  # a chain is an outlier beyond this times the paired chains' extreme,
OUTLIER_MARGIN = 10  # plus this much log density
OUTLIER_DECILE_FACTOR = 4  # caps that extreme. Evidence: in three_sources one chain on a plateau raised the limit

# ---- Children: rejection sampling ----
LOW_ENVELOPE_CONSTANT = 6  # proposals per draw that cost less than a short chain
HIGH_ENVELOPE_CONSTANT = 24  # and than a long one. Evidence: 8 student_t(10) take 2.2 times the gradients by MCMC
SHARED_HESSIAN_ENVELOPE_CONSTANT = 1.6  # plus dimension / 2; above it a Hessian per draw is cheaper
ENVELOPE_SCREENING_INPUTS = 16
ENVELOPE_NUTS_TRANSITIONS = 3  # at each upstream draw
TAIL_DISTANCE = 9  # sds beyond a Gaussian's mass. Evidence: chains missed a wide component of weight 0.01
LIGHT_TAIL_WEIGHT, LIGHT_WIDTHS = 0.08, (1.0, 1.03, 1.06, 1.1, 1.17, 1.3)
HEAVY_TAIL_WEIGHT, HEAVY_WIDTHS = 0.4, (1.0, 1.25)
# In MCSE units. The envelope is fitted to the first, which leaves room for what its samples are too few to show.
ENVELOPE_BIAS_LEVELS = (BIAS_TOLERANCE / 5, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0)

# ---- Children: inner chains ----
GAUSSIAN_FIT_INPUTS = 4
MAX_HESSIAN_DIMENSION = 32  # for a Hessian per draw
MAX_SHARED_HESSIAN_SCALE_RATIO = 1.6  # Evidence: a few much wider conditionals hid in the bias estimate's averages
MAX_DENSE_METRIC_ENTRIES = 3000  # per unit of gradient weight
LOW_DIMENSION = 4  # up to which failed rejection sampling implies a heavy tail
CHILD_QUARTER_PERIOD_STEPS = (1, 2, 3, 5)
MIN_ACCEPT_RATE = {1: 0.2, 2: 0.5}  # by step count: below it, more steps are not tried
CHILD_QUARTER_PERIOD_MIN_ACCEPT = 0.85
BASE_DECAY_RATE, DECAY_RATE_PER_REJECTION = 0.08, 2.5  # predict a chain length; rejections are autocorrelated
MAX_QUARTER_PERIOD_LENGTH = 8
NEAR_GAUSSIAN_NUTS_STEPS = 12
PILOT_INPUT_COUNT = 6
PILOT_WARMUP_ITERATIONS = 200
PILOT_CALIBRATION_TRANSITIONS = 16  # per chain
PILOT_THIN = 12
REGRESSION_INPUTS_PER_COLUMN, MIN_REGRESSION_INPUTS = 5, 48
REGRESSION_CHAIN_LENGTH = 4
SCREENING_INPUTS = 48
SCREENING_LENGTH = 12
LENGTH_GROWTH = 3  # between bias estimates that show no decay
MAX_EXTRAPOLATION = 2  # a chain's length over the length observed
OBSERVED_LENGTH_FACTOR, MIN_OBSERVED_LENGTH = 1.1, 5
MAX_HMC_LENGTH = 24  # above it NUTS is screened too
MAX_BIAS_ESTIMATES = 4  # per candidate
ADAPTIVE_COST_FACTOR = 20  # gradients per warm-up iteration, above which a warm-up per draw may be cheaper
ADAPTIVE_TRANSITION_COST = 30  # gradients, assumed before it is measured
CHILD_MAX_GRADIENTS_PER_DRAW = 40_000
UNVALIDATED_GRADIENTS, UNVALIDATED_MAX_LENGTH = 500, 20  # per draw of a run that has already failed
