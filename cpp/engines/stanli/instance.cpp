#include "engines/stanli/instance.hpp"

#include <utility>

#include "engines/json.hpp"
#include "engines/stanli/v0_24/native/error_text.hpp"

namespace cutstan {
namespace {

using stanli::ErrorKind;
using stanli::get_api;
using stanli::get_text_after;

constexpr int kRandomFailureAttempts = 200;

std::string take_message(char* error) {
  const std::string message = error ? error : "";
  get_api().bs_free_error_msg(error);
  return message;
}

}  // namespace

void StanliInstance::Call::record(const double* point, std::size_t size, std::optional<std::uint64_t> row_seed) {
  q.assign(point, point + size);
  q.push_back(0);  // so that data() is never null
  seed = row_seed;
  is_recorded = true;
}

StanliInstance::StanliInstance(std::shared_ptr<const StanliSource> source, const std::vector<Array>& inputs)
    : source_(std::move(source)), bridge_(nullptr, get_api().bs_model_destruct) {
  for (const Array& input : inputs) append_json_member(input, input_members_);
  const std::string json = make_json_object(source_->members + input_members_);
  std::string error;
  handle_ = source_->optimizer ? source_->optimizer->construct_model(source_->mir, json, error)
                               : stanli::construct_model(source_->mir, json, {}, error);
  if (!handle_) throw_construction_error(error);

  dimension_ = get_api().n_unconstrained(handle_.get());
  const std::int64_t column_count = get_api().wa_n_columns(handle_.get());
  has_write_array_ = column_count > 0;
  row_.resize(1 + (has_write_array_ ? column_count : get_api().n_constrained(handle_.get())));

  // stanli tries interpreted blocks at a few points, and constructs the model without them if all of those fail.
  // Without a warning, the blocks hold only variables of size zero.
  const std::string warning = source_->writes_derived && !has_write_array_ ? get_api().warnings(handle_.get()) : "";
  if (!warning.empty()) {
    const std::string reason = get_text_after(warning, "every probe point (");
    throw_construction_error(reason.substr(0, reason.rfind("), so ")));
  }
}

void StanliInstance::throw_construction_error(const std::string& message) const {
  const ErrorKind kind = stanli::classify_error(message, true);
  const std::string text = stanli::clean_message(message);
  // With parameters, a rejection at stanli's probe points says nothing about the posterior.
  if (kind == ErrorKind::kRejection && dimension_ == 0) throw DataRejectedError(add_location(text, nullptr));
  if (kind == ErrorKind::kProgramError) {
    throw ProgramError(source_->title + ", Stan stops: " + add_location(text, nullptr));
  }
  throw UnsupportedProgramError(source_->title + ", stanli cannot run the program: " + add_location(text, nullptr));
}

double StanliInstance::log_density(const double* q, double* gradient) {
  double value;
  const bool has_error = get_api().grad(handle_.get(), q, &value, gradient) != 0;
  if (!has_error && reject_nan(value) > kRejected) {
    if (source_->optimizer) last_density_.record(q, dimension_);
    return value;
  }
  last_failure_.record(q, dimension_);
  is_failure_confirmed_ = false;
  if (has_error) handle_failed_call(query_density_error(last_failure_.q.data()));
  return kRejected;
}

const double* StanliInstance::write_row(const double* q, std::uint64_t seed) {
  const stanli::Api& api = get_api();
  if (row_.size() == 1) return row_.data();
  // The two halves pick one of 2^64 streams of Stan's MIXMAX generator, which do not overlap.
  if (source_->draws_randomly) api.wa_seed_chain(handle_.get(), seed, seed >> 32);
  if ((has_write_array_ ? api.wa_row : api.constrain)(handle_.get(), q, row_.data()) == 0) {
    if (source_->optimizer && source_->writes_derived) last_row_.record(q, dimension_, seed);
    return row_.data();
  }
  last_failure_.record(q, dimension_, seed);
  is_failure_confirmed_ = false;
  handle_failed_call(query_row_error(last_failure_.q.data()));
  return nullptr;
}

bool StanliInstance::confirm() {
  const auto confirm_call = [&](const Call& call) {
    if (!call.is_recorded || !source_->is_optimized()) return true;
    return call.seed ? source_->optimizer->confirm_row(handle_.get(), call.q.data(), *call.seed)
                     : source_->optimizer->confirm_density(handle_.get(), call.q.data());
  };
  // A sum of squares overflows where its terms do not, so the fast mode may reject extreme points that are harmless.
  const bool checks_failure = !std::exchange(is_failure_confirmed_, true) && !source_->is_fast();
  const bool agrees =
      confirm_call(last_density_) && confirm_call(last_row_) && (!checks_failure || confirm_call(last_failure_));
  last_density_.is_recorded = last_row_.is_recorded = false;
  return agrees;
}

std::vector<Span> StanliInstance::get_spans() const {
  const auto get_name = has_write_array_ ? get_api().wa_column_name : get_api().constrained_name;
  std::vector<Span> spans;
  for (std::size_t i = 0; i + 1 < row_.size(); ++i) add_column(spans, get_name(handle_.get(), i));
  return spans;
}

std::vector<double> StanliInstance::unconstrain(const std::vector<Array>& values) {
  std::vector<double> q(dimension_);
  char error[stanli::kErrorSize] = "";
  const std::string json = make_json_object("", values);
  if (get_api().unconstrain_inits(handle_.get(), json.c_str(), q.data(), error, sizeof error) != 0) {
    throw ProgramError(source_->title + ", Stan rejects the initial values: " + error);
  }
  return q;
}

std::string StanliInstance::describe_failure() {
  return last_failure_.is_recorded ? add_location(failure_, &last_failure_) : failure_;
}

// `call` is null for an error at construction.
std::string StanliInstance::add_location(const std::string& message, const Call* call) const {
  if (!source_->locate_error) return message;
  return source_->locate_error(message, [&](const std::string& mir) -> std::string {
    const stanli::PrintSuppressor suppressor;
    try {
      StanliInstance prefix(std::make_shared<StanliSource>(StanliSource{"", mir, source_->members + input_members_,
                                                                        source_->writes_derived,
                                                                        source_->draws_randomly, nullptr, nullptr}),
                            {});
      if (!call || prefix.dimension() != dimension_) return "";
      const bool succeeds = call->seed ? prefix.write_row(call->q.data(), *call->seed) != nullptr
                                       : prefix.log_density(call->q.data(), nullptr) > kRejected;
      return succeeds ? "" : prefix.failure_;
    } catch (const std::runtime_error& error) {
      return error.what();
    }
  });
}

void StanliInstance::handle_failed_call(const std::string& message) {
  failure_ = message.empty() ? "Stan rejects the point, and gives no reason." : stanli::clean_message(message);
  const ErrorKind kind = message.empty() ? ErrorKind::kRejection : stanli::classify_error(message, false);
  if (kind == ErrorKind::kProgramError) throw ProgramError(source_->title + ", Stan stops: " + describe_failure());
  if (kind == ErrorKind::kUnsupported) {
    throw UnsupportedProgramError(source_->title + ", stanli cannot run the program: " + describe_failure() +
                                  "\nUse the engine cmdstan.");
  }
}

// The gradient's own call discards the error. A sampler that is told to start at q and take no step reports it.
std::string StanliInstance::query_density_error(const double* q) {
  const stanli::PrintSuppressor suppressor;
  double unused = 0;
  if (dimension_ == 0) {
    char* error = nullptr;
    if (get_bridge()) get_api().bs_log_density(get_bridge(), true, true, q, &unused, &error);
    return take_message(error);
  }
  stanli::SampleOptions options;
  stanli::MetricOptions metric;
  get_api().sample_opts_init(&options);
  get_api().metric_opts_init(&metric);
  options.chains = options.num_threads = 1;
  options.warmup = options.samples = metric.adapt_engaged = 0;
  options.inits = q;
  char error[stanli::kErrorSize] = "";
  get_api().sample(handle_.get(), &options, &metric, 0, &unused, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr,
                   nullptr, nullptr, error, sizeof error);
  const std::string message = error, reason = get_text_after(message, "first error: ");
  return reason == message ? "" : reason;
}

// BridgeStan's generator cannot be given our seed, so a failure that is itself random may take several attempts.
std::string StanliInstance::query_row_error(const double* q) {
  const stanli::PrintSuppressor suppressor;
  if (!get_bridge()) return "";
  std::vector<double> unused(1 + get_api().bs_param_num(get_bridge(), true, true));
  stanli::BridgeRng* rng = get_api().bs_rng_construct(1, nullptr);
  char* error = nullptr;
  for (int attempts = source_->draws_randomly ? kRandomFailureAttempts : 1; attempts > 0 && !error; --attempts) {
    get_api().bs_param_constrain(get_bridge(), true, true, q, unused.data(), rng, &error);
  }
  get_api().bs_rng_destruct(rng);
  return take_message(error);
}

stanli::BridgeHandle* StanliInstance::get_bridge() {
  if (!bridge_) bridge_.reset(stanli::construct_bridge(get_api(), source_->mir, source_->members + input_members_));
  return bridge_.get();
}

}  // namespace cutstan
