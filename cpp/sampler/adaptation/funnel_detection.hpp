// Detects the funnel of a centered hierarchy by probing, since a few chains may never reach its small scales.
#pragma once

#include "sampler/kernels/scale_move.hpp"

namespace cutstan {

// Scale moves for the funnels that have mass far below the bulk's scale at any upstream draw, among `scale_indices` and
// `candidates`. `centers` has a typical point for each upstream draw. A move has a `small_scale_point` only if its mean
// subspace was valid at every center, and otherwise scales about the group's mean.
std::vector<ScaleMove> detect_funnels(Density& density, const Matrix& inputs, const Matrix& centers, const Vector& sd,
                                      const std::vector<Index>& scale_indices,
                                      const std::vector<ScaleMove>& candidates);

}  // namespace cutstan
