/* Forks inside a scope while another thread is busy in the agent. The children go on calling and
 * exit normally: they must not hang, touch the device or write to the parent's capture. */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "hazard.h"

static pa_module module, busy;
static int done;

static void *keep_busy(void *unused) {
  while (!__atomic_load_n(&done, __ATOMIC_RELAXED)) {
    OK(pa_forward_begin(busy));
    OK(pa_forward_end(busy));
    usleep(20);
  }
  return unused;
}

static void be_child(void) {
  const long waits = standin_calls("aclrtSynchronizeDevice");
  alarm(60);
  OK(pa_forward_end(module));
  OK(pa_step_end());
  one_step(module);
  OK(pa_shutdown());
  REQUIRE(standin_calls("aclrtSynchronizeDevice") == waits);
  exit(0);
}

int main(void) {
  pthread_t thread;
  int i, status;
  start_device();
  OK(pa_init("{\"module_steps\": 2, \"timed_steps\": 0}"));
  OK(pa_module_register("a", &module));
  OK(pa_module_register("busy", &busy));
  one_step(module);

  OK(pa_step_begin());
  OK(pa_forward_begin(module));
  REQUIRE(pthread_create(&thread, NULL, keep_busy, NULL) == 0);
  for (i = 0; i < 5; ++i) {
    const pid_t child = fork();
    if (child == 0) be_child();
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
  }
  __atomic_store_n(&done, 1, __ATOMIC_RELAXED);
  REQUIRE(pthread_join(thread, NULL) == 0);
  OK(pa_forward_end(module));
  OK(pa_step_end());
  OK(pa_shutdown());
  return 0;
}
