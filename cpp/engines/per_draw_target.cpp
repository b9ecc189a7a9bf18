#include "engines/per_draw_target.hpp"

namespace cutstan {

class PerDrawTarget::PerDrawModel final : public Model {
 public:
  PerDrawModel(const PerDrawTarget& target, std::unique_ptr<Instance> instance)
      : target_(target), instance_(std::move(instance)) {
    for (const Input& input : target.mapping().inputs) arrays_.push_back(input.array);
  }

  bool bind(const double* values) override {
    const IoMapping& mapping = target_.mapping();
    if (mapping.inputs.empty()) return true;
    for (std::size_t i = 0; i < arrays_.size(); ++i) {
      const Input& input = mapping.inputs[i];
      for (std::size_t k = 0; k < input.sources.size(); ++k) {
        arrays_[i].values[input.positions[k]] = values[input.sources[k]];
      }
    }
    instance_.reset();
    try {
      instance_ = target_.construct_(arrays_);
    } catch (const DataRejectedError& rejection) {
      bind_failure_ = rejection.what();
      return false;
    }
    if (instance_->dimension() != target_.dimension()) {
      instance_.reset();
      throw ProgramError(mapping.title + ": the number of parameters changes with the upstream draw.");
    }
    return true;
  }

  double log_density(const double* q, double* gradient) override {
    return instance_ ? instance_->log_density(q, gradient) : kRejected;
  }

  bool write(const double* q, std::uint64_t seed, double* outputs) override {
    if (!instance_) return false;
    if (!outputs_) outputs_ = map_outputs(target_.mapping(), instance_->get_spans());
    const double* row = instance_->write_row(q, seed);
    if (row) outputs_->copy(row, outputs);
    return row != nullptr;
  }

  bool confirm() override { return !instance_ || instance_->confirm(); }
  std::string failure() override { return instance_ ? instance_->describe_failure() : bind_failure_; }

 private:
  const PerDrawTarget& target_;
  std::unique_ptr<Instance> instance_;
  std::vector<Array> arrays_;
  std::optional<IndexMap> outputs_;
  std::string bind_failure_ = "No upstream draw is bound.";
};

PerDrawTarget::PerDrawTarget(Constructor construct, IoMapping mapping, std::size_t dimension)
    : PooledTarget(std::move(mapping)), construct_(std::move(construct)), dimension_(dimension) {
  if (!this->mapping().inputs.empty()) return;
  std::unique_ptr<Instance> first = construct_without_inputs();
  dimension_ = first->dimension();
  add_first_model(std::make_unique<PerDrawModel>(*this, std::move(first)));
}

std::vector<double> PerDrawTarget::unconstrain(const std::vector<Array>& values) const {
  return construct_without_inputs()->unconstrain(values);
}

std::unique_ptr<Model> PerDrawTarget::build_model() const {
  return std::make_unique<PerDrawModel>(*this, mapping().inputs.empty() ? construct_without_inputs() : nullptr);
}

std::unique_ptr<Instance> PerDrawTarget::construct_without_inputs() const {
  try {
    return construct_({});
  } catch (const DataRejectedError& rejection) {
    throw ProgramError(mapping().title + ", Stan rejects the data: " + rejection.what());
  }
}

}  // namespace cutstan
