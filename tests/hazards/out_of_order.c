/* Every call, made when it should not be. None of them spoils the steps that follow. */
#include "hazard.h"

static void nothing_is_allowed(pa_module module) {
  FAILS(pa_module_register("a", &module), PA_ERROR_ORDER, "pa_init");
  FAILS(pa_module_describe(module, PA_KIND_LAYER, 0, 0), PA_ERROR_ORDER, "pa_init");
  FAILS(pa_job_describe("{}"), PA_ERROR_ORDER, "pa_init");
  FAILS(pa_step_begin(), PA_ERROR_ORDER, "pa_init");
  FAILS(pa_forward_begin(module), PA_ERROR_ORDER, "pa_init");
  FAILS(pa_backward_end(module), PA_ERROR_ORDER, "pa_init");
  FAILS(pa_optimizer_begin(), PA_ERROR_ORDER, "pa_init");
  FAILS(pa_out_of_memory("no"), PA_ERROR_ORDER, "pa_init");
  FAILS(pa_step_end(), PA_ERROR_ORDER, "pa_init");
  FAILS(pa_shutdown(), PA_ERROR_ORDER, "pa_init");
}

int main(void) {
  pa_module a, b, again;
  start_device();
  nothing_is_allowed(1);

  OK(pa_init("{\"module_steps\": 3, \"timed_steps\": 0}"));
  FAILS(pa_init(NULL), PA_ERROR_ORDER, "already");
  OK(pa_module_register("a", &a));
  OK(pa_module_register("b", &b));
  OK(pa_module_register("a", &again));
  REQUIRE(again == a);
  FAILS(pa_step_end(), PA_ERROR_ORDER, "no step");
  FAILS(pa_forward_begin(a), PA_ERROR_ORDER, "no step");

  OK(pa_step_begin());
  FAILS(pa_step_begin(), PA_ERROR_ORDER, "already");
  FAILS(pa_forward_end(a), PA_ERROR_ORDER, "not open");
  FAILS(pa_optimizer_end(), PA_ERROR_ORDER, "not open");
  FAILS(pa_collective_end(77), PA_ERROR_ORDER, "not open");
  FAILS(pa_forward_begin(0), PA_ERROR_ARGUMENT, "module");
  FAILS(pa_forward_begin(12345), PA_ERROR_ARGUMENT, "module");
  OK(pa_forward_begin(a));
  FAILS(pa_backward_end(a), PA_ERROR_ORDER, "not open");
  FAILS(pa_forward_end(b), PA_ERROR_ORDER, "not open");
  OK(pa_forward_end(a));
  FAILS(pa_forward_end(a), PA_ERROR_ORDER, "not open");
  OK(pa_step_end());

  /* A scope left open is dropped, and its step is kept. */
  OK(pa_step_begin());
  OK(pa_forward_begin(b));
  FAILS(pa_step_end(), PA_ERROR_ORDER, "still open");
  FAILS(pa_forward_end(b), PA_ERROR_ORDER, "no step");

  one_step(a);
  OK(pa_shutdown());
  nothing_is_allowed(a);
  return 0;
}
