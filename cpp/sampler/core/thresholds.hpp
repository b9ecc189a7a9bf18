// The tuned constants of the C++ sampler. Changing one changes draws, and needs a new SAMPLER_VERSION.
//
// "Evidence" names the test or the measurement that a value answers. A value without it was chosen by hand, and no
// measurement of its sensitivity is recorded.
#pragma once

#include "sampler/core/linear_algebra.hpp"

namespace cutstan {

// ---- Initial points ----
// Attempts within the given radius, as in Stan.
inline constexpr int kDefaultInitAttempts = 100;
// Attempts at any radius number kBaseInitAttempts + kExtraInitValues / (dimension + 1).
inline constexpr int kBaseInitAttempts = 300;
inline constexpr int kExtraInitValues = 4000;
// One in this many evaluations is timed. It affects no draw.
inline constexpr int kTimingInterval = 13;
// A Cholesky pivot below this fraction of its diagonal entry counts as singular.
inline constexpr double kMinRelativePivot = 1e-11;
// The location regression clips each principal component score to this many sds.
inline constexpr double kMaxPredictorScore = 8;

// ---- Integrator and kernels ----
// The energy error above which a step is halved.
inline constexpr double kMaxEnergyError = 1.5;
// The energy error of a divergence without refinement, as in Stan.
inline constexpr double kDivergenceEnergy = 1000;
inline constexpr int kMaxStepHalvings = 10;
// After this many halvings, an energy jump that follows nearly exact substeps is a discontinuity.
inline constexpr int kDiscontinuityHalvings = 4;
// "Nearly exact" is kMaxEnergyError divided by this.
inline constexpr int kDiscontinuityErrorRatio = 64;
// One transition in this many, at random, is unrefined, so that chains cross discontinuities.
inline constexpr int kUnrefinedTransitionInterval = 8;
// Proposals of each scale move after a trajectory.
inline constexpr int kScaleMoveRepeats = 2;
// The search for an initial step size accepts an energy error below this.
inline constexpr double kStepSearchEnergyError = 0.3;
// The search gives up below this step size.
inline constexpr double kMinStepSize = 1e-30;
// Each trajectory multiplies the step by a uniform factor between these two.
inline constexpr double kMinStepJitter = 0.92;
inline constexpr double kMaxStepJitter = 1.08;
// With larger steps NUTS steps over its U-turns.
inline constexpr double kMaxStepSize = 1.15;

// ---- Warm-up ----
// Bounds on the draws that warm-up keeps in memory.
inline constexpr int kMaxHistoryValues = 2'000'000, kMinHistoryDraws = 24, kMaxHistoryDraws = 2000;
// Warm-up may end early when the largest Fisher divergence of a coordinate is below this,
inline constexpr double kWhitenedMaxDivergence = 0.75;
// their mean is below this,
inline constexpr double kWhitenedMeanDivergence = 0.15;
// and no mean whitened gradient exceeds this.
inline constexpr int kWhitenedMaxMeanGradient = 2;
// The early phase, with a diagonal metric, is a fifth of warm-up and at most this long. For twice as long the standard
// leapfrog is used. Evidence: the leapfrog that is exact for a Gaussian brings distant initial points in slowly.
inline constexpr int kMaxEarlyIterations = 60;
// Where the search for a step size starts.
inline constexpr double kInitialStepSize = 0.5;
// The iteration of the first metric update.
inline constexpr int kFirstMetricUpdate = 6;
// The maximum tree depth in the early phase, and in the phase of equal length after it.
inline constexpr int kEarlyMaxDepth = 6, kMiddleMaxDepth = 8;
// Accepted transitions between metric updates.
inline constexpr int kMinMovesPerUpdate = 3;
// Draws since the last update that are needed to end early.
inline constexpr int kMinHeldOutDraws = 12;
// Iterations that follow the decision to end early.
inline constexpr int kFinalStepSizeIterations = 30;
// The shortest warm-up that ends early.
inline constexpr int kMinWarmupIterations = 90;
// Gradients for a maximization within a subspace.
inline constexpr int kSubspaceEvaluations = 50;
// The sds of the log scale factor, one of which each scale move picks.
inline constexpr double kScaleMoveWidths[] = {0.3, 0.8, 2};

// ---- Inner chains ----
// Random initial points that are tried before a warm-up from scratch.
inline constexpr int kMaxInitializationAttempts = 20;
// Gradients for the maximization from a known mode's initial point.
inline constexpr int kModeEvaluations = 100;
// The Newton decrement at which a chain's maximization has converged.
inline constexpr double kModeTolerance = 0.01;
// Gradients for the maximization from the predicted location,
inline constexpr int kCenterEvaluations = 60;
// and for each repetition under the local Hessian,
inline constexpr int kCenterRetryEvaluations = 40;
// of which there are at most this many.
inline constexpr int kMaxHessianRounds = 4;
// The finite difference step for a Hessian, in whitened units.
inline constexpr double kHessianStep = 1e-3;
// Added to each mode's weight relative to the heaviest, so that each is proposed.
inline constexpr double kMinModeWeight = 1e-3;
// A Gaussian initial point z is shrunk if its log density is more than kInitialLpSlack + kInitialLpSlope * |z|^2 below
// the mode's.
inline constexpr int kInitialLpSlack = 4;
inline constexpr double kInitialLpSlope = 1.5;
// How often it is shrunk.
inline constexpr int kMaxInitialHalvings = 5;
// Gradient matching stops at a squared error of kGradientMatchTolerance + kGradientMatchSlope * dimension,
inline constexpr int kGradientMatchTolerance = 50;
inline constexpr int kGradientMatchSlope = 25;
// or after this many steps.
inline constexpr int kMaxGradientMatchSteps = 8;
// An initial point in a tail must have at least this log Metropolis ratio.
inline constexpr double kMinTailLogRatio = -6;
// The spacing of the three log scale factors that are tried for it.
inline constexpr double kTailLogFactorStep = 1.3;
// Radial moves after each trajectory.
inline constexpr int kRadialMoveRepeats = 2;
// Coordinates are clipped to this many sds in drift statistics and moments.
inline constexpr double kMaxStandardScore = 20;
// A parent uses NUTS for one transition in this many, whatever its kernel.
inline constexpr int kParentNutsInterval = 16;
// Consecutive transitions at one upstream draw when a step size is calibrated.
inline constexpr int kCalibrationTransitions = 4;
// Proposals from each point when a scale move's jump distance is estimated.
inline constexpr int kJumpDistanceProposals = 4;
// Transitions after an outlier chain restarts. Evidence for restarting: three_sources has a plateau 1,000 below its
// mode.
inline constexpr int kMinRestartLength = 10;
// New chains for a draw whose final point the program rejects in its generated quantities.
inline constexpr int kMaxWriteRetries = 4;
// One exact Gaussian draw in this many also probes the tails.
inline constexpr int kGaussianProbeInterval = 8;
// Features of paired chains are clipped to this many sds.
inline constexpr double kMaxPairedScore = 5;
// The first transitions of a reference chain's burn-in use NUTS.
inline constexpr int kNutsBurnIn = 6;

// ---- Maximization and mode search ----
// The line search's sufficient increase.
inline constexpr double kArmijoFraction = 1e-4;
// Below this, L-BFGS treats a step as linear and clears its history.
inline constexpr double kMinRelativeCurvature = 1e-3;
// approach_typical_set stops at a Newton decrement of kApproachTolerance + kApproachSlope * dimension,
inline constexpr int kApproachTolerance = 20;
inline constexpr int kApproachSlope = 4;
// or after this many rounds
inline constexpr int kApproachRounds = 4;
// of this many gradients.
inline constexpr int kApproachEvaluations = 25;
// The Newton decrement and the finite difference step of a mode search.
inline constexpr double kModeSearchTolerance = 1e-4;
// Points within this squared whitened distance are one mode.
inline constexpr double kSameModeDistance = 0.5;
// The largest dimension for which Hessians are computed.
inline constexpr Index kMaxHessianDimension = 512;
inline constexpr int kLbfgsHistory = 8;
// A mode this far below the best one in log mass is ignored.
inline constexpr double kNegligibleModeLogMass = 14;
inline constexpr Index kMaxModeCount = 12;
// Up to this dimension, predicting a Hessian costs less than a gradient.
inline constexpr Index kMaxPredictedHessianDimension = 16;
// Tail probes at each upstream draw before a conditional counts as Gaussian.
inline constexpr int kGaussianFitProbes = 16;
// The relative error within which a gradient is linear.
inline constexpr double kLinearGradientTolerance = 1e-8;
// The relative error within which a log density is the Gaussian's.
inline constexpr double kGaussianLpTolerance = 1e-6;
// The distance of the farthest probe.
inline constexpr double kMaxGaussianProbeSds = 1000.0;
// Gradients for the first mode, for which no metric is known,
inline constexpr int kFirstModeEvaluations = 500;
// from at most this many initial points.
inline constexpr int kFirstModeAttempts = 4;
// Gradients for the maximization from an overdispersed point.
inline constexpr int kRandomStartEvaluations = 80;

// ---- Funnel detection ----
// A funnel whose log mass falls by more than this from the edge of the bulk inwards is ignored.
inline constexpr double kNegligibleFunnelLogMass = 12;
inline constexpr std::size_t kMaxFunnelCount = 8;
// Gradients are compared at one and two such steps along the log scale.
inline constexpr double kFunnelProbeStep = 4;
// At the first step, three or more gradients must exceed this, in inverse sds.
inline constexpr int kMinFunnelGradient = 4;
// A coordinate is in the group if its scale follows the probed one with an exponent between these two.
inline constexpr double kMinFunnelExponent = 0.35;
inline constexpr double kMaxFunnelExponent = 2.5;
// The mean subspace is fitted this far below the bulk's log scale.
inline constexpr int kSubspaceProbeDepth = 6;
// A coordinate with less than this fraction of the largest curvature leaves the group.
inline constexpr double kMinGroupCurvature = 1e-4;
// Directions with a smaller standardized curvature span the mean subspace.
inline constexpr double kSubspaceEigenvalue = 1e-3;
// The allowed deviation from that growth, on the log scale, over three units of log scale.
inline constexpr double kSubspaceLogTolerance = 0.5;

// ---- Transforms ----
inline constexpr int kMaxCouplings = 6, kMaxFailedCouplings = 2, kMaxSkewTransforms = 6;
// The fraction of the Fisher divergence that a coupling must remove to be worth its arithmetic.
inline constexpr double kMinDivergenceReduction = 0.08;
// Assumed of warm-up draws in significance tests.
inline constexpr double kAutocorrelationTime = 2.5;
// The squared z score that a skew transform needs.
inline constexpr int kSkewSignificance = 6;
inline constexpr double kMaxSkewTilt = 0.7;
// The ridge penalty per draw in a coupling's fit.
inline constexpr double kCouplingRidge = 0.002;
// The least reduction of one coordinate's Fisher divergence by a coupling.
inline constexpr double kMinCouplingGain = 0.002;
// The least gain in log likelihood per draw for a conditioner's skew transform,
inline constexpr double kMinConditionerSkewGain = 0.005;
// and for the last layer's together.
inline constexpr double kMinSkewLayerGain = 0.02;
// No transform is fitted below this Fisher divergence.
inline constexpr double kMinTransformDivergence = 0.05;

// ---- Metric and predictor fits ----
// Above this dimension a low-rank metric is tried first.
inline constexpr Index kMaxFullSearchDimension = 64;
// The largest dimension whose whole spectrum is computed.
inline constexpr Index kMaxDenseDimension = 320;
// Above this dimension the metric "auto" is diagonal.
inline constexpr Index kMaxLowRankDimension = 20000;
inline constexpr Index kMaxMetricRank = 48;
// With fewer draws the metric is diagonal.
inline constexpr int kMinDrawsForDirections = 8;
// A direction is kept if its log scale factor exceeds this times sqrt(dimension / draws),
inline constexpr double kDirectionNoiseFactor = 0.6;
// or this,
inline constexpr double kMaxDirectionThreshold = 0.35;
// and in over 32 dimensions only if it exceeds this.
inline constexpr double kMinDirectionThreshold = 0.15;
// Up to this dimension, one significant direction makes the metric dense.
inline constexpr int kMaxAutoDenseDimension = 16;
// A low-rank metric suffices if its Fisher divergence is below 2 plus this times the dimension.
inline constexpr double kLowRankDivergence = 0.03;
// With fewer distinct inputs the predictor is constant.
inline constexpr int kMinPredictorGroups = 4;

// ---- Rejection sampling ----
// At each upstream draw of an envelope fit.
inline constexpr int kImportanceSamplesPerDraw = 4;
// For one draw, before the sampler is abandoned.
inline constexpr int kMaxProposals = 200;
// The proposal's components relative to the narrowest, and the wider ones' weights within the tail weight. Evidence for
// wide components: chains miss a component of weight 0.01 that is 12 or 50 times as wide.
inline constexpr double kProposalWidths[] = {1, 1.8, 4.5, 14, 50}, kProposalTailWeights[] = {0, 0.6, 0.24, 0.1, 0.06};
// The importance samples' proposal is wider than Laplace's by this over sqrt(dimension + 1),
inline constexpr double kImportanceWidening = 0.7;
// and has this tail weight.
inline constexpr double kImportanceTailWeight = 0.4;

}  // namespace cutstan
