#include "sampler/conditional/rejection.hpp"

#include <numbers>

namespace cutstan {
namespace {

class Proposal {
 public:
  Proposal(ProposalMixture mixture, Index dimension) {
    for (int k = 0; k < kComponentCount; ++k) {
      widths_[k] = mixture.width * kProposalWidths[k];
      weights_[k] = k ? mixture.tail_weight * kProposalTailWeights[k] : 1 - mixture.tail_weight;
      normalizers_[k] = weights_[k] * std::pow(widths_[k], -static_cast<double>(dimension));
    }
  }

  void draw(Rng& rng, Vector& z) const {
    int component = 0;
    for (double remaining = rng.uniform(); component + 1 < kComponentCount && remaining > weights_[component];)
      remaining -= weights_[component++];
    rng.fill_normal(z);
    z *= widths_[component];
  }

  // The density over the proposal's. Were both a standard normal's, it would be 1.
  double density_ratio(double squared_distance, double lp_difference) const {
    double sum = 0;
    for (int k = 0; k < kComponentCount; ++k)
      sum += normalizers_[k] * std::exp(-lp_difference - squared_distance / (2 * widths_[k] * widths_[k]));
    return 1 / sum;
  }

 private:
  static constexpr int kComponentCount = std::ssize(kProposalWidths);
  double widths_[kComponentCount], weights_[kComponentCount], normalizers_[kComponentCount];
};

// Mass that is missing at this distance shifts no mean or sd, in any direction, by more than this times its weight. The
// unit is that in which the Monte Carlo error is one over the root of the number of draws.
double get_max_influence(double squared_distance) { return (1 + squared_distance) / std::numbers::sqrt2; }

// The same for each coordinate's mean and sd, and for the log density, given the coordinates in sds from the mode.
Vector get_feature_influences(const Vector& scores, double squared_distance) {
  const auto d = static_cast<double>(scores.size());
  Vector influences(2 * scores.size() + 1);
  influences << scores, (scores.array().square() - 1) / std::numbers::sqrt2, (squared_distance - d) / std::sqrt(2 * d);
  return influences.cwiseAbs().cwiseMax(1);
}

// The bias falls as the envelope constant rises, linearly between one sample's density ratio and the next one's.
double find_min_envelope_constant(const EnvelopeSamples& samples, const Proposal& proposal, double tolerance) {
  std::vector<std::pair<double, double>> influences;  // by ratio
  const double total = samples.row(2).sum();
  for (const auto& sample : samples.colwise()) {
    const double ratio = proposal.density_ratio(sample[0], sample[1]);
    if (ratio > 1) influences.emplace_back(ratio, sample[2] / total * get_max_influence(sample[0]));
  }
  if (samples.size() && !(total > 0 && total < kInfinity)) return kInfinity;
  if (influences.empty()) return 1;
  std::ranges::sort(influences, std::greater());
  double intercept = -tolerance, slope = 0;
  for (const auto& [ratio, influence] : influences) {
    if (intercept > slope * ratio) break;
    intercept += influence;
    slope += influence / ratio;
  }
  return intercept / slope;
}

}  // namespace

EnvelopeEvaluation evaluate_envelope(Density& density, const Matrix& inputs, const ChainConfig& config,
                                     int transition_count, std::uint64_t key, Index first) {
  const Index d = density.size();
  EnvelopeEvaluation evaluation{EnvelopeSamples::Zero(3, kImportanceSamplesPerDraw * inputs.cols()),
                                EnvelopeSamples::Zero(3, transition_count * inputs.cols())};
  const Proposal wide_proposal({1 + kImportanceWidening / std::sqrt(static_cast<double>(d + 1)), kImportanceTailWeight},
                               d);
  InnerChain chain(density, config);
  Vector z(d), q(d);
  for (Index draw = 0; draw < inputs.cols(); ++draw) {
    Rng rng(key, first + draw);
    density.bind(inputs, draw);
    const long count_before = density.evaluation_count();
    const bool has_mode = chain.find_center(inputs, draw);
    evaluation.initialization_cost += density.evaluation_count() - count_before;
    evaluation.mode_failure_count += !has_mode;
    if (!has_mode) continue;
    const Vector mode = chain.center();
    const Matrix inverse = chain.metric().inverse();
    const double mode_lp = chain.mode_lp();
    for (int i = 0; i < kImportanceSamplesPerDraw; ++i) {
      wide_proposal.draw(rng, z);
      chain.metric().move(mode, 1, z, q);
      const double lp_difference = density.log_density(q) - mode_lp, squared_distance = z.squaredNorm();
      evaluation.importance_samples.col(kImportanceSamplesPerDraw * draw + i) << squared_distance, lp_difference,
          wide_proposal.density_ratio(squared_distance, lp_difference);
    }
    if (transition_count) chain.draw_initial_point(true, rng);
    for (int i = 0; i < transition_count; ++i) {
      chain.step(config.nuts_kernel, rng);
      const Point& point = chain.point();
      evaluation.mcmc_samples.col(transition_count * draw + i) << (inverse * (point.q - mode)).squaredNorm(),
          point.lp - mode_lp, 1;
    }
  }
  return evaluation;
}

double find_min_envelope_constant(const std::vector<EnvelopeSamples>& sample_sets, Index dimension,
                                  ProposalMixture mixture, double tolerance) {
  double envelope_constant = 1;
  for (const EnvelopeSamples& samples : sample_sets)
    envelope_constant =
        std::max(envelope_constant, find_min_envelope_constant(samples, {mixture, dimension}, tolerance));
  return envelope_constant;
}

DrawBlock draw_by_rejection(Density& density, const Matrix& inputs, const ChainConfig& config, ProposalMixture mixture,
                            double envelope_constant, std::uint64_t key, Index first) {
  DrawBlock block;
  block.draws.setZero(density.output_size(), inputs.cols());
  block.missing_weight.setZero(2 * density.size() + 1);
  const Proposal proposal(mixture, density.size());
  InnerChain chain(density, config);
  Vector z(density.size()), q(density.size()), outputs(density.output_size());
  const auto draw_accepted = [&](Rng& rng) {
    for (int i = 0; i < kMaxProposals; ++i) {
      proposal.draw(rng, z);
      chain.metric().move(chain.center(), 1, z, q);
      const double accept_ratio =
          proposal.density_ratio(z.squaredNorm(), density.log_density(q) - chain.mode_lp()) / envelope_constant;
      if (!(rng.uniform() < accept_ratio)) continue;
      if (accept_ratio > 1)
        block.missing_weight +=
            (accept_ratio - 1) *
            get_feature_influences((q - chain.center()).cwiseQuotient(chain.scale()), z.squaredNorm());
      return true;
    }
    return false;
  };
  for (Index draw = 0; draw < inputs.cols(); ++draw) {
    Rng rng(key, first + draw);
    density.bind(inputs, draw);
    if (!(chain.find_center(inputs, draw) && draw_accepted(rng) && density.write(q, rng, outputs))) {
      block.first_failure = draw;
      block.failure_count = 1;
      break;
    }
    block.draws.col(draw) = outputs;
  }
  return block;
}

}  // namespace cutstan
