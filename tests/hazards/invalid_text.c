/* Invalid UTF-8, bad JSON and text past its limit. */
#include "hazard.h"

int main(void) {
  static char long_path[5000];
  pa_module module;
  start_device();
  FAILS(pa_init("{\"output\": \"\xff\"}"), PA_ERROR_ARGUMENT, "UTF-8");
  FAILS(pa_init("{\"output\": "), PA_ERROR_CONFIG, "line 1");
  FAILS(pa_init("{\"modle_steps\": 3}"), PA_ERROR_CONFIG, "modle_steps");
  FAILS(pa_init("{\"module_steps\": -1}"), PA_ERROR_CONFIG, "module_steps");
  FAILS(pa_init("{\"backend\": \"tpu\"}"), PA_ERROR_CONFIG, "tpu");
  OK(pa_init("\xef\xbb\xbf{}\r\n"));

  FAILS(pa_module_register("layers.\xc3\x28", &module), PA_ERROR_ARGUMENT, "UTF-8");
  memset(long_path, 'a', sizeof long_path - 1);
  FAILS(pa_module_register(long_path, &module), PA_ERROR_ARGUMENT, "longer");
  FAILS(pa_job_describe("\xed\xa0\x80"), PA_ERROR_ARGUMENT, "UTF-8");
  FAILS(pa_job_describe("[]"), PA_ERROR_CONFIG, "object");
  FAILS(pa_job_describe("{\"layout\": {\"mbss\": 1}}"), PA_ERROR_CONFIG, "layout.mbss");
  FAILS(pa_job_describe("{\"layout\": {\"tp\": 0}}"), PA_ERROR_CONFIG, "tp");
  FAILS(pa_job_describe("{\"layout\": {\"pp\": 2}, \"stage\": 2}"), PA_ERROR_CONFIG, "stage");

  OK(pa_module_register("\xe5\xb1\x82.0", &module));
  FAILS(pa_module_describe(module, 99, 0, 0), PA_ERROR_ARGUMENT, "kind");
  one_step(module);
  OK(pa_shutdown());
  return 0;
}
