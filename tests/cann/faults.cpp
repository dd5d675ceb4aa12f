// Counts of calls, and injected errors.
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "state.h"

namespace standin {

Probe &probe(const char *function) {
  // Never destroyed: the host calls in from its own destructors.
  static auto &lock = *new std::mutex;
  static auto &probes = *new std::map<std::string, Probe>;
  const std::lock_guard<std::mutex> guard(lock);
  return probes[function];
}

int Probe::enter() {
  if (calls.fetch_add(1, std::memory_order_relaxed) != failing_call) return 0;
  if (code == STANDIN_THROW) throw std::runtime_error("injected exception\nwith a second line");
  if (code == STANDIN_THROW_INT) throw 42;
  return code;
}

}  // namespace standin

extern "C" {

void standin_fail(const char *function, int code, long skip) {
  standin::Probe &probe = standin::probe(function);
  probe.code = code;
  probe.failing_call = probe.calls + skip;
}

long standin_calls(const char *function) { return standin::probe(function).calls; }

const char *aclGetRecentErrMsg() { return ""; }
}
