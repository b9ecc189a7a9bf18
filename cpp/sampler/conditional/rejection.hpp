// Rejection sampling from Laplace's approximation, for conditionals that are nearly Gaussian.
//
// A draw is exact wherever the envelope lies above the density. Where it does not, the draw would need an importance
// weight above 1, and that weight is known. So the bias is measured on every draw, and need not be extrapolated.
#pragma once

#include "sampler/conditional/draw_loops.hpp"

namespace cutstan {

// A Gaussian a little wider than Laplace's, mixed with four much wider ones that cover and probe the tails.
struct ProposalMixture {
  double width = 1;
  double tail_weight = 0.085;  // the wider components' weight
};

// Points at which the density was compared with Laplace's approximation. The rows are the squared whitened distance
// from the mode, the log density less the mode's, and the weight that makes the points a sample of the conditional.
using EnvelopeSamples = Eigen::Matrix<double, 3, Eigen::Dynamic>;

struct EnvelopeEvaluation {
  EnvelopeSamples importance_samples;  // drawn around the mode, mostly in the tails
  EnvelopeSamples mcmc_samples;        // by NUTS from a dispersed start, which can find what the others miss
  long initialization_cost = 0;        // the gradients spent on finding modes
  long mode_failure_count = 0;         // upstream draws at which no mode was found
};

// Runs `transition_count` transitions of NUTS at each upstream draw.
EnvelopeEvaluation evaluate_envelope(Density& density, const Matrix& inputs, const ChainConfig& config,
                                     int transition_count, std::uint64_t key, Index first);

// The smallest envelope constant at which each set of samples shows a bias, in sds, below `tolerance`.
double find_min_envelope_constant(const std::vector<EnvelopeSamples>& sample_sets, Index dimension,
                                  ProposalMixture mixture, double tolerance);

// `envelope_constant` is about the number of proposals for a draw.
DrawBlock draw_by_rejection(Density& density, const Matrix& inputs, const ChainConfig& config, ProposalMixture mixture,
                            double envelope_constant, std::uint64_t key, Index first);

}  // namespace cutstan
