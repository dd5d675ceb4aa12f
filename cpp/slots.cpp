// Finds which virtual slots torch_npu's Python methods call on its allocator.
//
// The slots move between versions, the library is stripped, and a wrong guess can be `raw_delete`.
// So a child process puts a decoy in the allocator's place and lets the library's own code pick.
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csetjmp>
#include <utility>

#include "bridge.h"

namespace profile_agent {
namespace {

constexpr std::size_t kSlots = 128;
constexpr unsigned kSecondsAllowed = 10;

std::jmp_buf called;

template <int Slot>
void decoy_method() {
  std::longjmp(called, Slot + 1);
}

template <std::size_t... Slot>
constexpr std::array<void (*)(), kSlots> decoy_methods(std::index_sequence<Slot...>) {
  return {{decoy_method<Slot>...}};
}

void try_method(Address method, Address argument, int *slot) {
  const int slot_after = setjmp(called);
  if (slot_after == 0) {
    as<void *(void *, void *)>(method)(nullptr, as<void>(argument));
  } else {
    *slot = slot_after - 1;
  }
}

[[noreturn]] void run_child(Address variable, rust::Slice<const Address> methods, Address argument,
                            int *slots) noexcept {
  // The job's handlers must not run here, and a fault must leave no core file.
  struct sigaction leave = {};
  leave.sa_handler = _exit;
  sigset_t fatal;
  sigfillset(&fatal);
  for (const int number : {SIGALRM, SIGSEGV, SIGBUS, SIGILL, SIGABRT}) {
    sigaction(number, &leave, nullptr);
    sigdelset(&fatal, number);
  }
  sigprocmask(SIG_SETMASK, &fatal, nullptr);
  alarm(kSecondsAllowed);

  static constexpr auto table = decoy_methods(std::make_index_sequence<kSlots>());
  static const void *decoy[64] = {table.data()};
  *as<void *>(variable) = decoy;
  for (std::size_t i = 0; i < methods.size(); ++i) try_method(methods[i], argument, &slots[i]);
  _exit(0);
}

}  // namespace

void find_slots(Address variable, rust::Slice<const Address> methods, Address argument, rust::Slice<int> slots) {
  std::fill(slots.begin(), slots.end(), -1);
  const std::size_t bytes = methods.size() * sizeof(int);
  void *mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return;
  int *shared = static_cast<int *>(mapping);
  std::fill_n(shared, methods.size(), -1);

  // A bare clone, unlike fork, runs none of the job's fork handlers and sends it no SIGCHLD.
  const long child = syscall(SYS_clone, 0L, 0L, 0L, 0L, 0L);
  if (child == 0) run_child(variable, methods, argument, shared);
  if (child > 0) {
    while (waitpid(static_cast<pid_t>(child), nullptr, __WALL) < 0 && errno == EINTR) {
    }
    std::copy_n(shared, std::min(methods.size(), slots.size()), slots.begin());
  }
  munmap(mapping, bytes);
}

}  // namespace profile_agent
