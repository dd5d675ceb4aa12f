/* A trainer that says nothing about itself, and runs out of memory if given an argument. */
#include <stdio.h>

#include "profile_agent.h"

int main(int count, char **arguments) {
  static char next[1 << 16];
  pa_module layer;
  int step, failures = pa_init(NULL);
  failures += pa_module_register("layers.0", &layer);
  for (step = 0; step < 20 && !pa_should_stop(); ++step) {
    failures += pa_step_begin();
    failures += pa_forward_begin(layer);
    if (count > 1 && step == 2) return failures + pa_out_of_memory(arguments[1]);
    failures += pa_forward_end(layer);
    failures += pa_backward_begin(layer);
    failures += pa_backward_end(layer);
    if (step == 1) failures += pa_step_skipped();
    failures += pa_step_end();
  }
  pa_next_config(next, sizeof next, NULL);
  printf("{\"version\": \"%s\", \"steps\": %d, \"next\": %s}\n", pa_version(), step, *next ? next : "null");
  return failures + pa_shutdown();
}
