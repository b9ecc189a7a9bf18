#include "engines/stanli/v0_24/native/autodiff_stack.hpp"

#include <future>
#include <memory>
#include <stdexcept>
#include <vector>

#include "engines/stanli/v0_24/native/tls_slots.hpp"

namespace cutstan::stanli {
namespace {

std::string probe_mir;
std::size_t stack_slot = 0;

// A program that only prints. Each of its calls installs its autodiff stack on the thread, and removes it afterwards.
class StackProbe {
 public:
  explicit StackProbe(const Api& api)
      : api_(api),
        slots_(get_tls_slots(reinterpret_cast<const void*>(api.grad))),
        model_(construct_bridge(api, probe_mir, ""), api.bs_model_destruct) {}

  ~StackProbe() {
    if (retained_slot_) *retained_slot_ = nullptr;
  }

  std::vector<void*> read_slots() const {
    std::vector<void*> values;
    for (void** slot : slots_) values.push_back(*slot);
    return values;
  }

  // The thread's slots in the middle of a call.
  std::vector<void*> read_slots_during_call() {
    observed_slots_.clear();
    active_probe = this;
    double unused = 0;
    if (model_) api_.bs_log_density(model_.get(), true, true, &unused, &unused, nullptr);
    active_probe = nullptr;
    if (observed_slots_.empty()) throw std::runtime_error("stanli does not pass on what a program prints");
    return observed_slots_;
  }

  void observe() { observed_slots_ = read_slots(); }
  void*& slot(std::size_t index) { return *slots_.at(index); }
  void retain(std::size_t index, void* stack) { *(retained_slot_ = slots_.at(index)) = stack; }

  static inline thread_local StackProbe* active_probe = nullptr;

 private:
  const Api& api_;
  std::vector<void**> slots_;
  std::unique_ptr<BridgeHandle, void (*)(BridgeHandle*)> model_;
  std::vector<void*> observed_slots_;
  void** retained_slot_ = nullptr;
};

// A call sets two slots to one address: Stan Math's pointer, and stanli's record of it. If the first is set beforehand,
// stanli installs nothing and leaves it unchanged. If the second is, stanli clears it.
std::size_t find_stack_slot(const Api& api) {
  StackProbe probe(api);
  const std::vector<void*> during = probe.read_slots_during_call(), after = probe.read_slots();
  std::vector<std::size_t> set_indices;
  for (std::size_t i = 0; i < during.size(); ++i) {
    if (during[i] && !after[i]) set_indices.push_back(i);
  }
  if (set_indices.size() == 2 && during[set_indices[0]] == during[set_indices[1]]) {
    for (const std::size_t index : set_indices) {
      probe.slot(index) = during[index];
      const bool installs_again = probe.read_slots_during_call()[set_indices[0] + set_indices[1] - index] != nullptr;
      const bool is_unchanged = probe.slot(index) == during[index];
      probe.slot(index) = nullptr;
      if (is_unchanged && !installs_again) return index;
    }
  }
  throw std::runtime_error("it gives threads their autodiff stacks in an unknown way");
}

}  // namespace

void find_stack_pointer(const Api& api) {
  probe_mir = compile_mir(api, "parameters { real x; } model { print(x); }");
  // On a new thread, which cannot have a stack already.
  stack_slot = std::async(std::launch::async, find_stack_slot, std::cref(api)).get();
}

void install_thread_stack(const Api& api) {
  thread_local StackProbe probe(api);
  if (!probe.slot(stack_slot)) probe.retain(stack_slot, probe.read_slots_during_call()[stack_slot]);
}

bool notify_stack_probe() {
  if (StackProbe::active_probe) StackProbe::active_probe->observe();
  return StackProbe::active_probe != nullptr;
}

}  // namespace cutstan::stanli
