// Multistart search for the modes of a density.
#pragma once

#include <optional>

#include "sampler/geometry/laplace.hpp"

namespace cutstan {

struct ModeSearchResult {
  Metric metric;               // from the mean Hessian at the best modes, unless one was given
  Matrix mode_initial_points;  // from which maximization reaches every significant mode; empty if none was found
  Matrix best_modes;           // for each upstream draw, or NaN
  Matrix precisions;           // in few dimensions: the negative Hessian at each best mode, whitened and flattened
  double min_precision = 1;    // over the best modes and the whitened coordinates
  Index new_mode_count = 0;    // significant ones, besides the first and the known modes
  bool is_multimodal = false;  // whether one upstream draw has two modes, of any mass
  bool has_all_modes = true;   // false if there were too many modes to keep
};

// Maximizes from `count` overdispersed points around `known_mode`. Each column holds a final point, its log density,
// and 1 if the maximization converged.
Matrix maximize_from_random_points(Density& density, const Metric& metric, const Vector& known_mode, int count,
                                   Rng& rng);

// Maximizes from `known_modes` and from `random_start_count` overdispersed points at each upstream draw. Without known
// modes, it first maximizes from `inits`.
ModeSearchResult search_modes(Density& density, const Matrix& inputs, const Inits& inits,
                              const std::optional<Metric>& metric, const Matrix& known_modes, int random_start_count,
                              std::uint64_t key, Index first);

}  // namespace cutstan
