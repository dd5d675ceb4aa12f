/* What a begin and end pair costs with no device work, beside clock_gettime. Run by benches/c-pair.
 * Batches of each alternate, and the figures are medians of this thread's CPU time. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "profile_agent.h"
#include "standin.h"

enum { BATCHES = 201, CALLS = 5000, CALLS_IN_A_SHORT_STEP = 2000 };

static double cpu_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *samples) {
  qsort(samples, BATCHES, sizeof *samples, ascending);
  return samples[BATCHES / 2];
}

static void measure(const char *name, pa_module module, int calls, const char *goal) {
  double clocks[BATCHES], pairs[BATCHES], start, clock_ns, pair_ns;
  struct timespec now;
  int batch, call, failures = 0;
  for (batch = 0; batch < BATCHES; ++batch) {
    start = cpu_ns();
    for (call = 0; call < CALLS; ++call) clock_gettime(CLOCK_MONOTONIC, &now);
    clocks[batch] = (cpu_ns() - start) / CALLS;
    failures |= pa_step_begin();
    start = cpu_ns();
    for (call = 0; call < calls; ++call) {
      failures |= pa_forward_begin(module);
      failures |= pa_forward_end(module);
    }
    pairs[batch] = (cpu_ns() - start) / calls;
    failures |= pa_step_end();
  }
  if (failures) {
    fprintf(stderr, "%s\n", pa_last_error());
    exit(1);
  }
  clock_ns = median(clocks);
  pair_ns = median(pairs);
  printf("%-34s %8.1f %9.1f %7.2f  %s\n", name, pair_ns, clock_ns, pair_ns / clock_ns, goal);
}

static int read_memory(void *bytes, pa_memory *memory) {
  memory->allocated_bytes = memory->peak_allocated_bytes = *(uint64_t *)bytes;
  return 0;
}

static int reset_peak(void *bytes) { return bytes == NULL; }

/* With a window of all the module steps that `measure` takes. */
static pa_module start(const char *backend, const pa_callbacks *callbacks) {
  char config[128];
  pa_module module = 0;
  sprintf(config, "{\"backend\": \"%s\", \"module_steps\": %d, \"timed_steps\": 0}", backend, BATCHES);
  pa_shutdown();
  pa_init(config);
  pa_set_callbacks(callbacks);
  pa_module_register("layers.0", &module);
  return module;
}

int main(void) {
  uint64_t bytes = UINT64_C(20) << 30;
  pa_callbacks callbacks = {0};
  pa_module module = start("cpu", NULL);
  printf("%-34s %8s %9s %7s  %s\n", "", "pair, ns", "clock, ns", "ratio", "goal");
  measure("measuring", module, CALLS, "4 at most");
  measure("window closed", module, CALLS, "under 1");
  measure("measuring, 2,000 pairs a step", start("cpu", NULL), CALLS_IN_A_SHORT_STEP, "4 at most");

  callbacks.user_data = &bytes;
  callbacks.read_memory = read_memory;
  callbacks.reset_peak = reset_peak;
  measure("measuring, with counter callbacks", start("cpu", &callbacks), CALLS, "");

  aclInit(NULL);
  aclrtSetDevice(0);
  measure("measuring, on the stand-in ACL", start("acl", NULL), CALLS, "");
  return pa_shutdown();
}
