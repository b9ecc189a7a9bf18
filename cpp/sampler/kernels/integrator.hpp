// Hamiltonian dynamics in whitened coordinates.
#pragma once

#include "sampler/core/metric.hpp"

namespace cutstan {

struct PhasePoint : Point {
  explicit PhasePoint(Index size) : Point(size), v(size) {}
  Vector v;
  double energy = 0;
};

// A leapfrog step with kicks of tan(h/2) and a drift of sin(h). It is reversible and keeps volume like the usual one,
// and for a unit normal density, wherever centered, it is the exact flow for the time h.
struct LeapfrogStep {
  LeapfrogStep(double kick, double drift) : kick(kick), drift(drift) {}
  explicit LeapfrogStep(double kick) : LeapfrogStep(kick, 2 * kick / (1 + kick * kick)) {}
  LeapfrogStep halved() const { return LeapfrogStep(kick / (1 + std::sqrt(1 + kick * kick))); }
  LeapfrogStep reversed() const { return LeapfrogStep(-kick, -drift); }
  // The standard leapfrog dissipates energy far from the mode, which brings a distant initial point in quickly.
  LeapfrogStep to_standard_leapfrog() const { return LeapfrogStep(kick, 2 * kick); }
  double kick, drift;
};

enum class StepOutcome {
  kUnrefined,  // one step kept the energy error within the tolerance
  kRefined,    // several shorter ones did
  kBlocked,    // the trajectory must end: a discontinuity, or a refinement that is not reversible
  kDivergent,  // no step was short enough
};

// A step whose energy error exceeds the tolerance is halved until it does not, as in WALNUTS (Bou-Rabee, Carpenter,
// Kleppe and Liu). So one step size serves all scales of a funnel, and upstream draws that differ in scale.
class Integrator {
 public:
  explicit Integrator(Density& density) : density_(density), next_(density.size()), reversed_(density.size()) {}

  void prepare(const Metric& metric, bool may_refine) {
    metric_ = &metric;
    may_refine_ = may_refine;
  }

  // `state` is undefined after an outcome that ends the trajectory.
  StepOutcome advance(PhasePoint& state, LeapfrogStep step) {
    if (!may_refine_) {
      const double initial_energy = state.energy;
      leapfrog(state, state, step);
      return state.energy - initial_energy < kDivergenceEnergy ? StepOutcome::kUnrefined : StepOutcome::kDivergent;
    }
    leapfrog(state, next_, step);
    if (!(std::abs(next_.energy - state.energy) <= kMaxEnergyError)) return advance_refined(state, step);
    std::swap(state, next_);
    return StepOutcome::kUnrefined;
  }

 private:
  enum class SubstepOutcome { kAccurate, kInaccurate, kDiscontinuity };

  void leapfrog(const PhasePoint& from, PhasePoint& to, LeapfrogStep step) {
    to.v = from.v + step.kick * from.whitened_gradient;
    metric_->move(from.q, step.drift, to.v, to.q);
    to.energy = kInfinity;
    if (!density_.evaluate(to)) return;
    metric_->whiten(to);
    to.v += step.kick * to.whitened_gradient;
    to.energy = to.v.squaredNorm() / 2 - to.lp;
  }

  // Tests 2^halvings steps by the range of the energy, which is the same in both directions.
  SubstepOutcome integrate_substeps(const PhasePoint& from, PhasePoint& to, LeapfrogStep step, int halvings) {
    double min_energy = from.energy, max_energy = min_energy;
    for (int i = 0; i < 1 << halvings; ++i) {
      leapfrog(i ? to : from, to, step);
      if (!(std::max(to.energy, max_energy) - std::min(to.energy, min_energy) <= kMaxEnergyError)) {
        const bool is_discontinuous = halvings >= kDiscontinuityHalvings && i > 0 &&
                                      max_energy - min_energy < kMaxEnergyError / kDiscontinuityErrorRatio;
        return is_discontinuous ? SubstepOutcome::kDiscontinuity : SubstepOutcome::kInaccurate;
      }
      min_energy = std::min(min_energy, to.energy);
      max_energy = std::max(max_energy, to.energy);
    }
    return SubstepOutcome::kAccurate;
  }

  StepOutcome advance_refined(PhasePoint& state, LeapfrogStep full_step) {
    LeapfrogStep step = full_step;
    for (int halvings = 1; halvings <= kMaxStepHalvings; ++halvings) {
      const SubstepOutcome outcome = integrate_substeps(state, next_, step = step.halved(), halvings);
      if (outcome == SubstepOutcome::kInaccurate) continue;
      if (outcome == SubstepOutcome::kDiscontinuity) return StepOutcome::kBlocked;
      LeapfrogStep reverse_step = full_step.reversed();
      for (int reverse_halvings = 0; reverse_halvings < halvings;
           ++reverse_halvings, reverse_step = reverse_step.halved()) {
        if (integrate_substeps(next_, reversed_, reverse_step, reverse_halvings) != SubstepOutcome::kInaccurate)
          return StepOutcome::kBlocked;
      }
      std::swap(state, next_);
      return StepOutcome::kRefined;
    }
    return next_.is_valid() ? StepOutcome::kDivergent : StepOutcome::kBlocked;
  }

  Density& density_;
  const Metric* metric_ = nullptr;
  bool may_refine_ = true;
  PhasePoint next_, reversed_;
};

}  // namespace cutstan
