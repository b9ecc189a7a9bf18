// Paired chains, from which inference/child/bias.py estimates the initialization bias.
#pragma once

#include "sampler/conditional/chain.hpp"

namespace cutstan {

// Two independent chains at each upstream draw: the primary one as in a run, and a reference one from an overdispersed
// point with a burn-in, or from a tail. Their features are each coordinate, its distance from the center, and the log
// density, standardized within the pair. Matrices are (features x records) sums over the pairs, where D(t) is the
// difference between the chains.
struct PairedChainSums {
  Matrix difference, difference_squares;          // of D(t)
  Matrix autocovariance, autocovariance_squares;  // of the mean over t of D(t) D(t + lag)
  Vector stuck_fraction;                 // of the fraction of intervals of each lag in which a chain never moved
  Matrix final_points, final_gradients;  // both chains' final points, and the gradients there
  Matrix moments;       // of each coordinate's mean first four powers, from the center and in the metric's units
  Vector lp_increases;  // by pair: the primary chain's largest increase, or the chains' largest late difference
  Vector lp_deficits;   // by pair: InnerChain::get_lp_deficit of the primary chain
  long initialization_cost = 0, transition_cost = 0;  // in gradients, of the primary chains
};

PairedChainSums run_paired_chains(Density& density, const Matrix& inputs, const ChainConfig& config, int burn_in,
                                  int record_count, int stride, std::uint64_t key, Index first);

}  // namespace cutstan
