/* Exits inside a scope, after finalizing ACL, and calls the agent from an exit handler. */
#include <unistd.h>

#include "hazard.h"

static long waits;

static void after_main(void) {
  pa_module module;
  if (standin_calls("aclrtSynchronizeDevice") != waits) _exit(1);
  if (pa_module_register(NULL, &module) == PA_OK || pa_last_error() == NULL) _exit(1);
}

int main(void) {
  pa_module module;
  atexit(after_main);
  start_device();
  OK(pa_init(NULL));
  OK(pa_module_register("a", &module));
  one_step(module);
  one_step(module);
  OK(pa_step_begin());
  OK(pa_forward_begin(module));
  FAILS(pa_step_begin(), PA_ERROR_ORDER, "already");
  aclFinalize();
  waits = standin_calls("aclrtSynchronizeDevice");
  exit(0);
}
