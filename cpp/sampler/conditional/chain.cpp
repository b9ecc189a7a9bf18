#include "sampler/conditional/chain.hpp"

namespace cutstan {

InnerChain::InnerChain(Density& density, const ChainConfig& config)
    : density_(density),
      config_(config),
      sampler_(density),
      laplace_(density),
      metric_(&config.metric),
      point_(density.size()),
      proposal_(density.size()),
      center_(density.size()),
      noise_(density.size()) {}

void InnerChain::resume(const Vector& q) {
  find_modes();
  point_.q = q;
  if (!density_.evaluate(point_)) density_.reject(RejectionSite::kInitialize);
  if (!modes_.empty()) set_mode(find_nearest_mode(q));
  metric_->whiten(point_);
}

void InnerChain::set_mode(std::size_t index) {
  mode_index_ = index;
  metric_ = &modes_[index].metric;
  mode_lp_ = modes_[index].log_evidence - modes_[index].log_volume;
}

Transition InnerChain::step(const KernelConfig& kernel, Rng& rng) {
  if (modes_.size() < 2) {
    const Transition transition = sampler_.transition(kernel, *metric_, point_, rng);
    for (int i = 0; i < kRadialMoveRepeats && !config_.heavy_tailed_indices.empty(); ++i)
      apply_radial_move(i == 1 && rng.uniform_index(2), rng);
    return transition;
  }
  // Each mode's metric serves the points nearest to it, so a move out of that cell is rejected. Jumps connect the
  // cells.
  proposal_ = point_;
  Transition transition = sampler_.transition(kernel, *metric_, point_, rng);
  if (find_nearest_mode(point_.q) != mode_index_) {
    std::swap(point_, proposal_);
    transition.has_moved = false;
  }
  transition.has_moved |= apply_mode_jump(rng);
  return transition;
}

// Metropolis on the log distance from the center, of one heavy-tailed coordinate or of all. Hamiltonian moves gain
// energy a little at a time, so they take long to reach as far.
void InnerChain::apply_radial_move(bool is_joint, Rng& rng) {
  const std::span heavy_tailed_indices(config_.heavy_tailed_indices),
      indices = is_joint ? heavy_tailed_indices
                         : heavy_tailed_indices.subspan(rng.uniform_index(std::ssize(heavy_tailed_indices)), 1);
  const double width = rng.uniform(0.5, 3) / std::sqrt(static_cast<double>(indices.size()));
  const double log_ratio = propose_radial_scaling(indices, width * rng.normal());
  if (rng.uniform() >= std::exp(log_ratio)) return;
  std::swap(point_, proposal_);
  metric_->whiten(point_);
}

// Evaluates `proposal_`, with those coordinates' distances from the center scaled. Returns the log Metropolis ratio.
double InnerChain::propose_radial_scaling(std::span<const Index> coordinates, double log_factor) {
  const double factor = std::exp(log_factor);
  proposal_.q = point_.q;
  for (const Index i : coordinates) proposal_.q[i] = center_[i] + factor * (point_.q[i] - center_[i]);
  density_.evaluate(proposal_);
  return proposal_.lp - point_.lp + static_cast<double>(coordinates.size()) * log_factor;
}

std::size_t InnerChain::draw_mode_index(Rng& rng) const {
  std::size_t index = 0;
  for (double remaining = rng.uniform(); index + 1 < mode_weights_.size() && remaining > mode_weights_[index];)
    remaining -= mode_weights_[index++];
  return index;
}

std::size_t InnerChain::find_nearest_mode(const Vector& q) const {
  const auto cost = [&](const Mode& mode) { return mode.squared_distance(q) / 2 + mode.log_volume; };
  return static_cast<std::size_t>(std::ranges::min_element(modes_, {}, cost) - modes_.begin());
}

// Metropolis-Hastings to the same whitened position at another mode, which corrects Laplace's weights.
bool InnerChain::apply_mode_jump(Rng& rng) {
  const std::size_t target = draw_mode_index(rng);
  if (target == mode_index_) return false;
  const Mode &from = modes_[mode_index_], &to = modes_[target];
  noise_ = from.inverse * (point_.q - from.q);
  to.metric.move(to.q, 1, noise_, proposal_.q);
  if (find_nearest_mode(proposal_.q) != target || !density_.evaluate(proposal_)) return false;
  const double log_ratio = proposal_.lp + to.log_volume - point_.lp - from.log_volume;
  if (rng.uniform() >= std::exp(log_ratio) * mode_weights_[mode_index_] / mode_weights_[target]) return false;
  std::swap(point_, proposal_);
  set_mode(target);
  metric_->whiten(point_);
  return true;
}

}  // namespace cutstan
