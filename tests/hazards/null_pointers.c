#include "hazard.h"

int main(void) {
  pa_module module = 7;
  pa_ticket ticket;
  pa_collective collective = {0};
  pa_tensor tensor = {NULL, 2, "bf16"};
  size_t needed;
  REQUIRE(strcmp(pa_last_error(), "") == 0);
  start_device();
  OK(pa_init(NULL));
  OK(pa_set_callbacks(NULL));
  OK(pa_set_stream(NULL));

  FAILS(pa_module_register(NULL, &module), PA_ERROR_ARGUMENT, "path");
  FAILS(pa_module_register("", &module), PA_ERROR_ARGUMENT, "path");
  FAILS(pa_module_register("a", NULL), PA_ERROR_ARGUMENT, "out");
  REQUIRE(module == 7);
  OK(pa_module_register("a", &module));
  FAILS(pa_module_shapes(module, NULL, 1, NULL, 0), PA_ERROR_ARGUMENT, "inputs");
  FAILS(pa_module_shapes(module, NULL, 0, &tensor, 1), PA_ERROR_ARGUMENT, "shape");
  OK(pa_module_shapes(module, NULL, 0, NULL, 0));
  FAILS(pa_job_describe(NULL), PA_ERROR_ARGUMENT, "json");
  FAILS(pa_next_config(NULL, 100, &needed), PA_ERROR_ARGUMENT, "json");

  OK(pa_step_begin());
  FAILS(pa_collective_begin(NULL, &ticket), PA_ERROR_ARGUMENT, "collective");
  FAILS(pa_collective_begin(&collective, &ticket), PA_ERROR_ARGUMENT, "kind");
  collective.kind = "all_reduce";
  FAILS(pa_collective_begin(&collective, NULL), PA_ERROR_ARGUMENT, "out");
  OK(pa_step_end());

  one_step(module);
  OK(pa_shutdown());
  return 0;
}
