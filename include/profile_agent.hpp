// Scope guards over profile_agent.h, for C++11 and later. Nothing here throws on the agent's
// account: a guard whose begin failed does not call its end, and status() says what happened.
//
//   profile_agent::Session session;
//   const profile_agent::Module layer("layers.0", PA_KIND_LAYER, parameter_bytes);
//   for (...) {
//     profile_agent::Step step;
//     { profile_agent::Forward scope(layer); ... }
//     { profile_agent::Backward scope(layer); ... }
//     { profile_agent::Optimizer scope; ... }
//   }
#ifndef PROFILE_AGENT_HPP
#define PROFILE_AGENT_HPP

#include <string>

#include "profile_agent.h"

namespace profile_agent {

// A registered module. Copies refer to the same one.
class Module {
 public:
  explicit Module(const std::string &path, pa_module_kind kind = PA_KIND_UNKNOWN,
                  uint64_t parameter_bytes = PA_UNKNOWN, uint32_t chunk = 0) noexcept
      : handle_(0), status_(pa_module_register(path.c_str(), &handle_)) {
    if (status_ == PA_OK) status_ = pa_module_describe(handle_, kind, parameter_bytes, chunk);
  }

  operator pa_module() const noexcept { return handle_; }
  pa_status status() const noexcept { return status_; }

 private:
  pa_module handle_;
  pa_status status_;
};

namespace detail {

class Guard {
 public:
  Guard(const Guard &) = delete;
  Guard &operator=(const Guard &) = delete;

  pa_status status() const noexcept { return status_; }

 protected:
  explicit Guard(pa_status status) noexcept : status_(status) {}
  ~Guard() = default;

  pa_status status_;
};

template <pa_status (*Begin)(), pa_status (*End)()>
class Scope : public Guard {
 public:
  Scope() noexcept : Guard(Begin()) {}
  ~Scope() {
    if (status_ == PA_OK) End();
  }
};

template <pa_status (*Begin)(pa_module), pa_status (*End)(pa_module)>
class ModuleScope : public Guard {
 public:
  explicit ModuleScope(pa_module module) noexcept : Guard(Begin(module)), module_(module) {}
  ~ModuleScope() {
    if (status_ == PA_OK) End(module_);
  }

 private:
  pa_module module_;
};

}  // namespace detail

// pa_init and pa_shutdown.
class Session : public detail::Guard {
 public:
  explicit Session(const char *config_json = nullptr) noexcept : Guard(pa_init(config_json)) {}
  explicit Session(const std::string &config_json) noexcept : Session(config_json.c_str()) {}
  ~Session() {
    if (status_ == PA_OK) pa_shutdown();
  }
};

using Step = detail::Scope<pa_step_begin, pa_step_end>;
using Optimizer = detail::Scope<pa_optimizer_begin, pa_optimizer_end>;
using Forward = detail::ModuleScope<pa_forward_begin, pa_forward_end>;
using Backward = detail::ModuleScope<pa_backward_begin, pa_backward_end>;
using Recompute = detail::ModuleScope<pa_recompute_begin, pa_recompute_end>;

// A collective or a pipeline transfer, from its start until it has completed.
class Collective : public detail::Guard {
 public:
  explicit Collective(const pa_collective &collective) noexcept : Guard(PA_OK), ticket_(0) {
    status_ = pa_collective_begin(&collective, &ticket_);
  }
  ~Collective() {
    if (status_ == PA_OK) pa_collective_end(ticket_);
  }

 private:
  pa_ticket ticket_;
};

// The proposal as JSON. Empty while there is none, and then pa_last_error() says why.
inline std::string next_config() {
  std::string json;
  size_t needed = 0;
  pa_status status = pa_next_config(nullptr, 0, &needed);
  while (status == PA_ERROR_BUFFER) {
    json.resize(needed);
    status = pa_next_config(&json[0], json.size(), &needed);
  }
  json.resize(status == PA_OK ? needed - 1 : 0);
  return json;
}

}  // namespace profile_agent

#endif
