// The part of stanli's C interface that we call, as of version 2 of its ABI.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "engines/stanli/v0_24/native/pass_switches.hpp"

namespace cutstan::stanli {

struct ModelHandle;
struct BridgeHandle;  // the same program behind BridgeStan's interface
struct BridgeRng;

struct ModelOptions {
  std::uint32_t seed = 1;
  int threads_per_chain = 1;
  int fast_math = 0;
};

struct SampleOptions {
  std::uint32_t seed;
  int chains, chain_id, warmup, samples, thin;
  double delta;
  int max_depth, save_warmup;
  double init_radius;
  const double* inits;
  int num_threads;
};

struct MetricOptions {
  int metric;
  const double* inverse_metric;
  double step_size;
  int adapt_engaged;
  double* adapted_step_size;
  double* adapted_inverse_metric;
};

struct Api {
  const char* (*build_id)();
  char* (*stan_to_mir)(const char* text, const char* const* include_paths, std::size_t count, int fast_math,
                       char* error, std::size_t error_size);
  void (*string_free)(char*);

  ModelHandle* (*model_new)(const char* mir, const char* json, const ModelOptions*, char* error,
                            std::size_t error_size);
  void (*model_free)(ModelHandle*);
  const char* (*warnings)(const ModelHandle*);
  std::int64_t (*n_unconstrained)(const ModelHandle*);
  int (*grad)(ModelHandle*, const double* q, double* value, double* gradient);
  int (*unconstrain_inits)(ModelHandle*, const char* json, double* q, char* error, std::size_t error_size);

  std::int64_t (*n_constrained)(const ModelHandle*);
  const char* (*constrained_name)(const ModelHandle*, std::int64_t);
  int (*constrain)(ModelHandle*, const double* q, double* row);

  std::int64_t (*wa_n_columns)(const ModelHandle*);
  const char* (*wa_column_name)(const ModelHandle*, std::int64_t);
  void (*wa_seed_chain)(ModelHandle*, std::uint32_t seed, std::uint32_t chain);
  int (*wa_row)(ModelHandle*, const double* q, double* row);

  void (*sample_opts_init)(SampleOptions*);
  void (*metric_opts_init)(MetricOptions*);
  int (*sample)(ModelHandle*, const SampleOptions*, const MetricOptions*, int refresh, double* draws, double* stats,
                double* rows, void* progress, void* progress_user, void* poll, void* poll_user, int* interrupted,
                void* reports, char* error, std::size_t error_size);

  BridgeHandle* (*bs_model_construct)(const char* json, unsigned seed, char** error);
  void (*bs_model_destruct)(BridgeHandle*);
  int (*bs_log_density)(const BridgeHandle*, bool propto, bool jacobian, const double* q, double* value, char** error);
  int (*bs_param_num)(const BridgeHandle*, bool transformed, bool generated);
  int (*bs_param_constrain)(const BridgeHandle*, bool transformed, bool generated, const double* q, double* row,
                            BridgeRng*, char** error);
  BridgeRng* (*bs_rng_construct)(unsigned seed, char** error);
  void (*bs_rng_destruct)(BridgeRng*);
  void (*bs_free_error_msg)(char*);
};

// Loads the library at `path`, once. Call it before anything else here.
void load_library(const std::string& path);

// The interface, with the calling thread made ready to use it.
const Api& get_api();

// stanc's intermediate form of a program. Throws std::invalid_argument with stanc's message.
std::string compile_program(const std::string& text);

// As compile_program, for use while the library is being loaded.
std::string compile_mir(const Api& api, const std::string& text);

struct ModelDeleter {
  void operator()(ModelHandle* model) const;
};
using Handle = std::unique_ptr<ModelHandle, ModelDeleter>;

// How a model is constructed. The default is the reference mode, with no optimization.
struct Mode {
  Passes passes;
  // Reduces likelihoods to sufficient statistics. Only the runtime's half of stanli's fast mode is used: stanc's half
  // fuses multiplications with additions, which slows a likelihood that cannot be reduced.
  bool is_fast = false;
};

// Null, with `error` set, on failure.
Handle construct_model(const std::string& mir, const std::string& json, Mode mode, std::string& error);

// Null on failure. `members` are the data, as append_json_member writes them.
BridgeHandle* construct_bridge(const Api& api, const std::string& mir, const std::string& members);

// Discards the output of print() statements on this thread, while a call is repeated for a check or a message.
class PrintSuppressor {
 public:
  PrintSuppressor();
  PrintSuppressor(const PrintSuppressor&) = delete;
  ~PrintSuppressor();
};

inline constexpr std::size_t kErrorSize = 2048;

}  // namespace cutstan::stanli
