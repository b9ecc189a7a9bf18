#include "sampler/core/transform.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace cutstan {
namespace {

// Calls `visitor` on every number, list and matrix of a transform, in the order in which they are packed.
template <class Funnels, class Layers, class Visitor>
void visit_fields(Funnels& funnels, Layers& layers, Visitor visitor) {
  visitor(funnels);
  for (auto& funnel : funnels) {
    visitor(funnel.scale_index), visitor(funnel.exponent), visitor(funnel.level), visitor(funnel.group_indices);
    for (auto& index : funnel.group_indices) visitor(index);
    visitor(funnel.origin), visitor(funnel.basis), visitor(funnel.dual_basis);
  }
  visitor(layers);
  for (auto& [skews, coupling] : layers) {
    visitor(skews);
    for (auto& skew : skews) {
      visitor(skew.index), visitor(skew.knot), visitor(skew.width), visitor(skew.tilt), visitor(skew.offset),
          visitor(skew.gain);
    }
    visitor(coupling.conditioner_index), visitor(coupling.center), visitor(coupling.sd), visitor(coupling.targets);
    for (auto& target : coupling.targets) {
      visitor(target.index), visitor(target.origin);
      for (int k = 0; k < Coupling::kTerms; ++k) visitor(target.shift[k]), visitor(target.log_scale[k]);
    }
  }
}

}  // namespace

void Funnel::scale_residuals(double* q, double factor) {
  last_factor = factor;
  residuals.resize(origin.size());
  for (Index k = 0; k < residuals.size(); ++k) residuals[k] = q[group_indices[k]] - origin[k];
  coordinates.noalias() = dual_basis.transpose() * residuals;
  residuals.noalias() -= basis * coordinates;
  for (Index k = 0; k < residuals.size(); ++k) q[group_indices[k]] += (factor - 1) * residuals[k];
}

Transform::Transform(std::vector<Funnel> funnels, std::vector<Layer> layers)
    : funnels_(std::move(funnels)), layers_(std::move(layers)) {
  std::size_t size = 0;
  for (const Layer& layer : layers_) size += 2 * layer.skews.size() + 2 * layer.coupling.targets.size() + 1;
  tape_.resize(size);
}

Vector Transform::pack() const {
  std::vector<double> packed;
  visit_fields(funnels_, layers_, [&](const auto& item) {
    if constexpr (requires { item.rows(); }) {
      packed.insert(packed.end(), {static_cast<double>(item.rows()), static_cast<double>(item.cols())});
      packed.insert(packed.end(), item.data(), item.data() + item.size());
    } else if constexpr (requires { item.size(); }) {
      packed.push_back(static_cast<double>(item.size()));
    } else {
      packed.push_back(static_cast<double>(item));
    }
  });
  return Eigen::Map<const Vector>(packed.data(), empty() ? 0 : std::ssize(packed));
}

Transform Transform::unpack(const Vector& packed) {
  if (packed.size() == 0) return {};
  std::vector<Funnel> funnels;
  std::vector<Layer> layers;
  Index offset = 0;
  const auto read_next = [&] {
    if (offset == packed.size()) throw std::invalid_argument("The stored tuning is damaged.");
    return packed[offset++];
  };
  visit_fields(funnels, layers, [&]<class Item>(Item& item) {
    if constexpr (requires { item.rows(); }) {
      const auto rows = static_cast<Index>(read_next());
      item.resize(rows, static_cast<Index>(read_next()));
      std::generate_n(item.data(), item.size(), read_next);
    } else if constexpr (requires { item.size(); }) {
      item.resize(static_cast<std::size_t>(read_next()));
    } else {
      item = static_cast<Item>(read_next());
    }
  });
  return {std::move(funnels), std::move(layers)};
}

double Transform::forward(double* q) {
  double log_jacobian = 0, product = 1;
  double* tape = tape_.data() + tape_.size();
  for (auto layer = layers_.rbegin(); layer != layers_.rend(); ++layer) {
    const Coupling& coupling = layer->coupling;
    tape -= 2 * coupling.targets.size() + 1;
    if (!coupling.targets.empty()) {
      const auto [terms, term_derivatives] = coupling.terms(q[coupling.conditioner_index]);
      double* entry = tape;
      double jacobian_derivative = 0;
      for (const auto& [index, origin, shift, log_scale] : coupling.targets) {
        const double exponent = log_scale.dot(terms), exponent_derivative = log_scale.dot(term_derivatives),
                     scale = std::exp(exponent);
        const double scaled_residual = scale * (q[index] - origin);
        q[index] = origin + shift.dot(terms) + scaled_residual;
        *entry++ = scale;
        *entry++ = shift.dot(term_derivatives) + exponent_derivative * scaled_residual;
        log_jacobian += exponent;
        jacobian_derivative += exponent_derivative;
      }
      *entry = jacobian_derivative;
    }
    for (auto skew = layer->skews.rbegin(); skew != layer->skews.rend(); ++skew) {
      const SkewTransform::Value value = (*skew)(q[skew->index]);
      q[skew->index] = value.outer;
      *--tape = value.log_derivative_gradient;
      product *= * --tape = value.derivative;
      if (product < 1e-200 || product > 1e200) log_jacobian += std::log(std::exchange(product, 1));
    }
  }
  for (auto funnel = funnels_.rbegin(); funnel != funnels_.rend(); ++funnel) {
    funnel->scale_residuals(q, std::exp(funnel->log_scale(q)));
    log_jacobian += funnel->rank() * funnel->log_scale(q);
  }
  return log_jacobian + std::log(product);
}

void Transform::pullback(double* gradient) {
  for (Funnel& funnel : funnels_) {
    const double factor = funnel.last_factor;
    Vector& gradients = funnel.gradients;
    gradients.resize(funnel.origin.size());
    for (Index k = 0; k < gradients.size(); ++k) gradients[k] = gradient[funnel.group_indices[k]];
    gradient[funnel.scale_index] += funnel.exponent * (factor * gradients.dot(funnel.residuals) + funnel.rank());
    funnel.coordinates.noalias() = funnel.basis.transpose() * gradients;
    gradients.noalias() -= funnel.dual_basis * funnel.coordinates;
    for (Index k = 0; k < gradients.size(); ++k) gradient[funnel.group_indices[k]] += (factor - 1) * gradients[k];
  }
  const double* tape = tape_.data();
  for (const auto& [skews, coupling] : layers_) {
    for (const SkewTransform& skew : skews) {
      gradient[skew.index] = gradient[skew.index] * tape[0] + tape[1];
      tape += 2;
    }
    double conditioner_gradient = 0;
    for (const auto& target : coupling.targets) {
      conditioner_gradient += gradient[target.index] * tape[1];
      gradient[target.index] *= tape[0];
      tape += 2;
    }
    gradient[coupling.conditioner_index] += conditioner_gradient + *tape++;
  }
}

void Transform::invert(Matrix& points, Matrix& gradients) {
  Vector outer;
  for (Index k = 0; k < points.cols(); ++k) {
    auto q = points.col(k);
    for (Funnel& funnel : funnels_) funnel.scale_residuals(q.data(), std::exp(-funnel.log_scale(q.data())));
    for (const auto& [skews, coupling] : layers_) {
      for (const SkewTransform& skew : skews) q[skew.index] = skew.inverse(q[skew.index]);
      const Coupling::Terms terms = coupling.terms(q[coupling.conditioner_index]).first;
      for (const auto& [index, origin, shift, log_scale] : coupling.targets) {
        q[index] = origin + (q[index] - origin - shift.dot(terms)) * std::exp(-log_scale.dot(terms));
      }
    }
    forward((outer = q).data());
    pullback(gradients.col(k).data());
  }
}

}  // namespace cutstan
