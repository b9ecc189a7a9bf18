#include "engines/stanli/v0_24/native/pass_switches.hpp"

#include <pthread.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <mutex>

namespace cutstan::stanli {
namespace {

// putenv makes these buffers part of the environment. Changing the first letter then sets or unsets a variable without
// setenv, which could reallocate the environment while another thread reads it.
char graph_switches[][40] = {"STANLI_NO_CONSTFOLD=1", "STANLI_NO_REROLL=1", "STANLI_NO_PARTITION=1", "STANLI_NO_CSE=1",
                             "STANLI_NO_ISLAND=1"};
char control_switches[][40] = {"STANLI_STRUCTURED_LOOPS=0", "STANLI_REGION_MAP=0", "STANLI_BOUNDED_SPECIALIZATION=0",
                               "STANLI_NO_NATIVE_ADJ=1"};

constexpr Passes kAllPasses{.graph = true, .control = true};

void set_switches(Passes passes) {
  for (char* entry : graph_switches) entry[0] = passes.graph ? '_' : 'S';
  for (char* entry : control_switches) entry[0] = passes.control ? '_' : 'S';
}

struct SwitchLock {
  std::mutex mutex;
  std::condition_variable changed;
  Passes current;
  int holder_count = 0;
  std::uint64_t next_ticket = 0, admitted_count = 0;
};

// Never destroyed, as a thread may still hold it at exit.
SwitchLock* switch_lock = new SwitchLock;

// The threads that held the lock do not exist in a forked child.
void reset_after_fork() {
  switch_lock = new SwitchLock;
  set_switches(kAllPasses);
}

}  // namespace

void install_pass_switches() {
  for (char* entry : graph_switches) putenv(entry);
  for (char* entry : control_switches) putenv(entry);
  set_switches(kAllPasses);
  pthread_atfork(nullptr, nullptr, reset_after_fork);
}

void skip_destructors_if_constructing() {
#ifdef __GLIBC__  // only its on_exit gives the handler the exit status
  const std::lock_guard lock(switch_lock->mutex);
  if (switch_lock->holder_count == 0) return;
  const auto exit_now = [](int status, void*) {
    std::fflush(nullptr);
    _exit(status);
  };
  on_exit(exit_now, nullptr);
#endif
}

PassSelection::PassSelection(Passes passes) {
  SwitchLock& state = *switch_lock;
  std::unique_lock lock(state.mutex);
  const std::uint64_t ticket = state.next_ticket++;
  state.changed.wait(
      lock, [&] { return ticket == state.admitted_count && (state.holder_count == 0 || state.current == passes); });
  if (state.holder_count++ == 0) set_switches(state.current = passes);
  ++state.admitted_count;
  state.changed.notify_all();
}

PassSelection::~PassSelection() {
  SwitchLock& state = *switch_lock;
  const std::lock_guard lock(state.mutex);
  if (--state.holder_count == 0) set_switches(kAllPasses);
  state.changed.notify_all();
}

}  // namespace cutstan::stanli
