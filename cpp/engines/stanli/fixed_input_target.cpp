#include "engines/stanli/fixed_input_target.hpp"

#include <algorithm>
#include <cstdlib>

namespace cutstan {
namespace {

// A rejection at construction depends on the data alone, so it is an error.
std::unique_ptr<StanliInstance> construct(const std::shared_ptr<const StanliSource>& source) {
  try {
    return source ? std::make_unique<StanliInstance>(source, std::vector<Array>{}) : nullptr;
  } catch (const DataRejectedError& rejection) {
    throw ProgramError(source->title + ", Stan rejects the data: " + rejection.what());
  }
}

std::vector<std::size_t> parse_shape(const Span& span) {
  std::vector<std::size_t> shape;
  const std::string& column = span.last_column;
  for (std::size_t dot = column.find('.'); dot != column.npos; dot = column.find('.', dot + 1)) {
    shape.push_back(std::strtoull(column.c_str() + dot + 1, nullptr, 10));
  }
  return shape;
}

// The offset of each element of a variable, counted first index fastest, among the unconstrained parameters. There an
// array runs last index fastest, over vectors and matrices that run first index fastest.
std::vector<std::size_t> compute_offsets(const Span& span, std::size_t array_rank) {
  const std::vector<std::size_t> shape = parse_shape(span);
  std::vector<std::size_t> offsets(span.size);
  for (std::size_t position = 0; position < span.size; ++position) {
    std::size_t rest = position, offset = 0, stride = span.size;
    for (std::size_t axis = 0; axis < array_rank; ++axis) {
      stride /= shape.at(axis);
      offset += rest % shape[axis] * stride;
      rest /= shape[axis];
    }
    offsets[position] = span.start + offset + rest;
  }
  return offsets;
}

}  // namespace

class FixedInputTarget::FixedInputModel final : public Model {
 public:
  FixedInputModel(const FixedInputTarget& target, std::unique_ptr<StanliInstance> density,
                  std::unique_ptr<StanliInstance> prelude)
      : target_(target),
        density_(std::move(density)),
        prelude_(std::move(prelude)),
        prelude_point_(target.prelude_.values),
        point_(target.density_.values),
        gradient_(density_->dimension()) {
    point_.resize(density_->dimension());
  }

  bool bind(const double* inputs) override {
    target_.density_.from_inputs.copy(inputs, point_.data());
    is_bound_ = !prelude_;
    if (prelude_) {
      target_.prelude_.from_inputs.copy(inputs, prelude_point_.data());
      const double* results = prelude_->write_row(prelude_point_.data(), 0);
      if (!results) return false;
      target_.density_.from_prelude.copy(results, point_.data());
    }
    return is_bound_ = true;
  }

  double log_density(const double* q, double* gradient) override {
    if (!is_bound_) return kRejected;
    const double value = density_->log_density(fill_point(q), gradient ? gradient_.data() : nullptr);
    if (gradient) std::copy_n(gradient_.data() + target_.fixed_size(), target_.dimension(), gradient);
    return value;
  }

  bool write(const double* q, std::uint64_t seed, double* outputs) override {
    const double* row = is_bound_ ? density_->write_row(fill_point(q), seed) : nullptr;
    if (row) target_.outputs_.copy(row, outputs);
    return row != nullptr;
  }

  bool confirm() override {
    const bool is_prelude_confirmed = !prelude_ || prelude_->confirm();
    return density_->confirm() && is_prelude_confirmed;
  }

  std::string failure() override { return (is_bound_ || !prelude_ ? density_ : prelude_)->describe_failure(); }

 private:
  const double* fill_point(const double* q) {
    std::copy_n(q, target_.dimension(), point_.data() + target_.fixed_size());
    return point_.data();
  }

  const FixedInputTarget& target_;
  std::unique_ptr<StanliInstance> density_, prelude_;
  std::vector<double> prelude_point_, point_, gradient_;
  bool is_bound_ = false;
};

FixedInputTarget::FixedInputTarget(FixedInputProgram density, std::optional<FixedInputProgram> prelude,
                                   IoMapping mapping)
    : PooledTarget(std::move(mapping)) {
  auto first_prelude = construct(prelude ? prelude->source : nullptr);
  auto first_density = construct(density.source);
  if (prelude) prelude_ = map_fixed_values(*prelude, *first_prelude, {});
  density_ = map_fixed_values(density, *first_density, prelude ? first_prelude->get_spans() : std::vector<Span>{});
  outputs_ = map_outputs(this->mapping(), first_density->get_spans());
  dimension_ = first_density->dimension() - fixed_size();
  add_first_model(std::make_unique<FixedInputModel>(*this, std::move(first_density), std::move(first_prelude)));
}

FixedInputTarget::FixedValues FixedInputTarget::map_fixed_values(const FixedInputProgram& program,
                                                                 const Instance& instance,
                                                                 const std::vector<Span>& results) const {
  FixedValues fixed{program.source, {}, {}, {}};
  const std::vector<Span> spans = instance.get_spans();
  const std::vector<Input>& inputs = mapping().inputs;
  for (const auto& [name, array_rank] : program.fixed_parameters) {
    const auto input = std::ranges::find(inputs, name, [](const Input& element) { return element.array.name; });
    const Span* result = find_span(results, name);
    const Span* span = find_span(spans, name);
    const std::size_t size = input != inputs.end() ? input->array.values.size() : result ? result->size : 0;
    if (size != (span ? span->size : 0)) {
      throw UnsupportedProgramError(mapping().title + ", the size of " + name + " is not the declared one.");
    }
    if (!span) continue;

    const std::vector<std::size_t> offsets = compute_offsets(*span, array_rank);
    fixed.values.resize(span->start + size);
    if (input == inputs.end()) {
      for (std::size_t k = 0; k < size; ++k) fixed.from_prelude.add(result->start + k, offsets[k]);
      continue;
    }
    for (std::size_t k = 0; k < size; ++k) fixed.values[offsets[k]] = input->array.values[k];
    for (std::size_t k = 0; k < input->sources.size(); ++k) {
      fixed.from_inputs.add(input->sources[k], offsets[input->positions[k]]);
    }
  }
  return fixed;
}

std::unique_ptr<Model> FixedInputTarget::build_model() const {
  return std::make_unique<FixedInputModel>(*this, construct(density_.source), construct(prelude_.source));
}

}  // namespace cutstan
