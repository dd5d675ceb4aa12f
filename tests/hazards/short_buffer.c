/* pa_next_config into heap buffers of every size, so that a byte too many is seen. */
#include "hazard.h"

int main(void) {
  pa_module module;
  size_t needed = 0, capacity;
  char *json;
  start_device();
  OK(pa_init("{\"module_steps\": 2, \"timed_steps\": 1}"));
  OK(pa_job_describe("{\"layout\": {\"mbs\": 1}}"));
  OK(pa_module_register("layers.0", &module));
  one_step(module);
  FAILS(pa_next_config(NULL, 0, &needed), PA_ERROR_NO_PROPOSAL, "window");
  one_step(module);
  one_step(module);

  FAILS(pa_next_config(NULL, 0, &needed), PA_ERROR_BUFFER, "bytes");
  REQUIRE(needed > 2);
  for (capacity = 1; capacity < needed; ++capacity) {
    size_t again = 0;
    json = malloc(capacity);
    REQUIRE(pa_next_config(json, capacity, &again) == PA_ERROR_BUFFER);
    REQUIRE(again == needed && json[0] == '\0');
    free(json);
  }

  json = malloc(needed);
  OK(pa_next_config(json, needed, NULL));
  REQUIRE(strlen(json) == needed - 1);
  puts(json);
  free(json);
  OK(pa_shutdown());
  return 0;
}
