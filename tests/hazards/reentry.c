/* A callback that calls back into the agent gets an error, not a deadlock. */
#include "hazard.h"

static int calls;

static int synchronize(void *module) {
  FAILS(pa_forward_begin(*(pa_module *)module), PA_ERROR_ORDER, "callback");
  FAILS(pa_shutdown(), PA_ERROR_ORDER, "callback");
  ++calls;
  return 0;
}

int main(void) {
  pa_module module;
  pa_callbacks callbacks = {0};
  callbacks.user_data = &module;
  callbacks.synchronize = synchronize;
  start_device();
  OK(pa_init(NULL));
  OK(pa_set_callbacks(&callbacks));
  OK(pa_module_register("a", &module));
  one_step(module);
  one_step(module);
  REQUIRE(calls > 0);
  FAILS(pa_set_callbacks(NULL), PA_ERROR_ORDER, "window");
  OK(pa_shutdown());
  return 0;
}
