#include "engines/stanli/api.hpp"

#include <pthread.h>

#include <cstdio>
#include <mutex>
#include <stdexcept>

#include "engines/json.hpp"
#include "engines/shared_library.hpp"
#include "engines/stanli/v0_24/native/autodiff_stack.hpp"

namespace cutstan::stanli {
namespace {

constexpr int kAbiVersion = 2;

Api functions;
thread_local int suppressor_count = 0;

// stanc takes one program at a time, and a forked child could not use it if the fork happened in mid-call.
std::mutex stanc_mutex;

// Standard output is for results.
void print_to_stderr(const char* text, std::size_t size) {
  if (!notify_stack_probe() && suppressor_count == 0) std::fwrite(text, 1, size, stderr);
}

std::string quote_json(const std::string& text) {
  std::string quoted = "\"";
  for (const char element : text) {
    if (element == '"' || element == '\\' || static_cast<unsigned char>(element) < 0x20) {
      char escape[8];
      std::snprintf(escape, sizeof escape, "\\u%04x", element);
      quoted += escape;
    } else {
      quoted += element;
    }
  }
  return quoted + '"';
}

void load_functions(const SharedLibrary& library) {
  library.load_symbol("stanli_build_id", functions.build_id);
  library.load_symbol("stanli_stan_to_mir_with_opts", functions.stan_to_mir);
  library.load_symbol("stanli_string_free", functions.string_free);
  library.load_symbol("stanli_model_new_with_opts", functions.model_new);
  library.load_symbol("stanli_model_free", functions.model_free);
  library.load_symbol("stanli_warnings", functions.warnings);
  library.load_symbol("stanli_n_unconstrained", functions.n_unconstrained);
  library.load_symbol("stanli_grad", functions.grad);
  library.load_symbol("stanli_unconstrain_inits", functions.unconstrain_inits);
  library.load_symbol("stanli_n_constrained", functions.n_constrained);
  library.load_symbol("stanli_constrained_name", functions.constrained_name);
  library.load_symbol("stanli_constrain", functions.constrain);
  library.load_symbol("stanli_wa_n_columns", functions.wa_n_columns);
  library.load_symbol("stanli_wa_column_name", functions.wa_column_name);
  library.load_symbol("stanli_wa_seed_chain", functions.wa_seed_chain);
  library.load_symbol("stanli_wa_row", functions.wa_row);
  library.load_symbol("stanli_sample_opts_init", functions.sample_opts_init);
  library.load_symbol("stanli_metric_opts_init", functions.metric_opts_init);
  library.load_symbol("stanli_sample_multi_metric", functions.sample);
  library.load_symbol("bs_model_construct", functions.bs_model_construct);
  library.load_symbol("bs_model_destruct", functions.bs_model_destruct);
  library.load_symbol("bs_log_density", functions.bs_log_density);
  library.load_symbol("bs_param_num", functions.bs_param_num);
  library.load_symbol("bs_param_constrain", functions.bs_param_constrain);
  library.load_symbol("bs_rng_construct", functions.bs_rng_construct);
  library.load_symbol("bs_rng_destruct", functions.bs_rng_destruct);
  library.load_symbol("bs_free_error_msg", functions.bs_free_error_msg);
}

}  // namespace

void load_library(const std::string& path) {
  const auto unlock = [] { stanc_mutex.unlock(); };
  [[maybe_unused]] static const int fork_handlers = pthread_atfork([] { stanc_mutex.lock(); }, unlock, unlock);
  const std::lock_guard lock(stanc_mutex);
  static bool is_loaded = false;
  if (is_loaded) return;
  const SharedLibrary library(path);
  int (*abi_version)(), (*thread_safe)();
  library.load_symbol("stanli_abi_version", abi_version);
  library.load_symbol("stanli_thread_safe", thread_safe);
  if (abi_version() != kAbiVersion) {
    throw std::runtime_error("its C interface has version " + std::to_string(abi_version()) + ", not " +
                             std::to_string(kAbiVersion));
  }
  if (!thread_safe()) throw std::runtime_error("it was built without threads");
  load_functions(library);

  int (*set_print_callback)(void (*)(const char*, std::size_t), char**);
  library.load_symbol("bs_set_print_callback", set_print_callback);
  set_print_callback(print_to_stderr, nullptr);

  install_pass_switches();
  find_stack_pointer(functions);
  is_loaded = true;
}

const Api& get_api() {
  thread_local bool has_stack = false;
  if (!has_stack) install_thread_stack(functions);
  has_stack = true;
  return functions;
}

std::string compile_program(const std::string& text) {
  const std::lock_guard lock(stanc_mutex);
  return compile_mir(functions, text);
}

std::string compile_mir(const Api& api, const std::string& text) {
  std::string error(1 << 14, '\0');
  char* mir = api.stan_to_mir(text.c_str(), nullptr, 0, 0, error.data(), error.size());
  if (!mir) throw std::invalid_argument(error.c_str());
  std::string copy = mir;
  api.string_free(mir);
  return copy;
}

void ModelDeleter::operator()(ModelHandle* model) const { functions.model_free(model); }

Handle construct_model(const std::string& mir, const std::string& json, Mode mode, std::string& error) {
  const Api& api = get_api();
  const ModelOptions options{.fast_math = mode.is_fast};
  char message[kErrorSize] = "";
  const PassSelection selection(mode.passes);
  Handle model(api.model_new(mir.c_str(), json.c_str(), &options, message, sizeof message));
  if (!model) error = message;
  return model;
}

BridgeHandle* construct_bridge(const Api& api, const std::string& mir, const std::string& members) {
  const std::string manifest =
      "\"__stanli\":{\"build_id\":" + quote_json(api.build_id()) + ",\"mir\":" + quote_json(mir) + "},";
  const PassSelection selection(Passes{});
  return api.bs_model_construct(make_json_object(manifest + members).c_str(), ModelOptions{}.seed, nullptr);
}

PrintSuppressor::PrintSuppressor() { ++suppressor_count; }
PrintSuppressor::~PrintSuppressor() { --suppressor_count; }

}  // namespace cutstan::stanli
