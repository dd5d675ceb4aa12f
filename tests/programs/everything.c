/* Calls every function of the API, whatever they return, and prints how many calls that took. */
#include <stdio.h>

#include "profile_agent.h"

static int calls, failed;

static void note(int status) {
  ++calls;
  failed += status == PA_ERROR_FAILED;
}

int main(void) {
  const uint64_t shape[] = {2, 8};
  const pa_tensor tensor = {.shape = shape, .dimensions = 2, .dtype = "float32"};
  const pa_collective collective = {.kind = "all_reduce", .group_size = 2};
  pa_module module = 0;
  pa_ticket ticket = 0;
  size_t needed = 0;
  note(pa_init("{\"module_steps\": 2, \"timed_steps\": 0, \"log\": \"error\"}"));
  note(pa_set_callbacks(NULL));
  note(pa_set_stream(NULL));
  note(pa_job_describe("{\"layout\": {\"mbs\": 2}}"));
  note(pa_module_register("layers.0", &module));
  note(pa_module_describe(module, PA_KIND_LAYER, 64, 0));
  note(pa_module_shapes(module, &tensor, 1, &tensor, 1));
  for (int step = 0; step < 2; ++step) {
    note(pa_step_begin());
    note(pa_micro_batch(0));
    note(pa_forward_begin(module));
    note(pa_collective_begin(&collective, &ticket));
    note(pa_collective_end(ticket));
    note(pa_forward_end(module));
    note(pa_backward_begin(module));
    note(pa_recompute_begin(module));
    note(pa_recompute_end(module));
    note(pa_backward_end(module));
    note(pa_out_of_memory(NULL));
    note(pa_optimizer_begin());
    note(pa_optimizer_end());
    note(pa_step_skipped());
    note(pa_step_end());
    note(pa_should_stop());
  }
  note(pa_next_config(NULL, 0, &needed));
  note(pa_shutdown());
  printf("%d %d\n", calls, failed);
  return 7;
}
