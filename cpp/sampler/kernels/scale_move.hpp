// A Metropolis move along a funnel, where Hamiltonian moves only diffuse.
#pragma once

#include <vector>

#include "sampler/geometry/laplace.hpp"

namespace cutstan {

// Shifts a log scale, and scales its group's residuals from the funnel's mean subspace to match. In a centered
// hierarchy this is a step of the scale in the non-centered parameterization, so alternating it with HMC interweaves
// the two (Yu and Meng). The subspace is fixed for each upstream draw, so the move is valid even if it is wrong.
struct ScaleMove {
  mutable Funnel funnel;  // each thread has its own, whose origin follows the upstream draw
  // Maximizing from this point, with these sds as the metric, reaches the mean subspace. If empty, the origin is fixed.
  Vector small_scale_point, small_scale_sd;
  bool is_confirmed_funnel = false;  // whether probes found mass at scales far below the bulk's

  // Evaluates `to`, which has the group's residuals times exp(log_factor). Returns the acceptance probability.
  double move(Density& density, const Point& from, double log_factor, Point& to) const;
  double propose(Density& density, const Point& from, Point& to, Rng& rng) const;

  mutable long origin_bind_count = -1;
};

// Maximizes the density from `initial_point` over the coordinates whose `scale` is positive.
Point maximize_in_subspace(Density& density, const Vector& initial_point, const Vector& scale, double tolerance = 0.05);

// The expected squared jump distance of the scale coordinate from `points`, each at its own upstream draw.
double estimate_jump_distance(Density& density, const Matrix& inputs, const Matrix& points, const ScaleMove& scale_move,
                              Rng& rng);

}  // namespace cutstan
