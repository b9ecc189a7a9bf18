// The loops that make draws. Stream `first + k` of `key` serves column k, so blocks can be split anywhere.
#pragma once

#include "sampler/conditional/chain.hpp"
#include "sampler/conditional/gaussian.hpp"

namespace cutstan {

struct TransitionCounts {
  long divergence_count = 0, max_treedepth_count = 0, stuck_count = 0, retried_count = 0;
  double accept = 0;  // summed over the transitions
};

struct ChainSegment {
  RowMajorMatrix draws;  // the outputs, then Stan's seven sampler statistics
  Vector last;
  TransitionCounts counts;
};

// A parent's chain from `initial_point`. Keeps every `config.length`th transition, in `repeat` consecutive rows.
ChainSegment run_chain(Density& density, const ChainConfig& config, const Vector& initial_point, std::uint64_t key,
                       Index first, Index count, int repeat);

struct DrawBlock {
  RowMajorMatrix draws;
  TransitionCounts counts;
  // Sums and sums of squares of the change in each feature over the second half of the inner chains.
  Vector drift, drift_squares;
  // For rejection sampling: sums of each draw's missing importance weight times the size of each feature.
  Vector missing_weight;
  Index first_failure = -1;  // the first draw that the sampler could not make, or that the program rejected
  Index failure_count = 0;
  std::string reason;
};

DrawBlock draw_by_mcmc(Density& density, const Matrix& inputs, const ChainConfig& config, std::uint64_t key,
                       Index first);
DrawBlock draw_gaussian(Density& density, const Matrix& inputs, const GaussianFit& fit, std::uint64_t key, Index first);
DrawBlock evaluate_program(Density& density, const Matrix& inputs, std::uint64_t key, Index first);

// The first 1,000 outputs that change with the unconstrained `coordinate` at `q`. None if the program rejects `q`.
std::vector<Index> find_dependent_outputs(Density& density, const Matrix& inputs, const Vector& q, Index coordinate);

}  // namespace cutstan
