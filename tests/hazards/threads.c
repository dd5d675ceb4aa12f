/* Eight threads with no device of their own, in their own modules and in a shared one. Then all
 * eight race through every call, shutdown among them. */
#include <pthread.h>

#include "hazard.h"

enum { THREADS = 8, CALLS = 100 };

static void *measure(void *number) {
  char path[32];
  pa_module own, shared;
  int i;
  sprintf(path, "thread.%d", *(int *)number);
  OK(pa_module_register(path, &own));
  OK(pa_module_register("shared", &shared));
  for (i = 0; i < CALLS; ++i) {
    OK(pa_forward_begin(own));
    OK(pa_forward_begin(shared));
    OK(pa_forward_end(shared));
    OK(pa_forward_end(own));
    /* The message is this thread's own. */
    FAILS(pa_backward_end(own), PA_ERROR_ORDER, path);
  }
  return NULL;
}

static void *race(void *number) {
  pa_module module = 0;
  int i;
  for (i = 0; i < CALLS; ++i) {
    REQUIRE(pa_module_register("racer", &module) != PA_ERROR_FAILED);
    REQUIRE(pa_step_begin() != PA_ERROR_FAILED);
    REQUIRE(pa_forward_begin(module) != PA_ERROR_FAILED);
    REQUIRE(pa_forward_end(module) != PA_ERROR_FAILED);
    REQUIRE(pa_step_end() != PA_ERROR_FAILED);
    if (*(int *)number == 0 && i == CALLS / 2) OK(pa_shutdown());
  }
  return NULL;
}

static void run(void *(*body)(void *)) {
  pthread_t threads[THREADS];
  int numbers[THREADS], i;
  for (i = 0; i < THREADS; ++i) {
    numbers[i] = i;
    REQUIRE(pthread_create(&threads[i], NULL, body, &numbers[i]) == 0);
  }
  for (i = 0; i < THREADS; ++i) REQUIRE(pthread_join(threads[i], NULL) == 0);
}

int main(void) {
  start_device();
  OK(pa_init("{\"module_steps\": 10000}"));
  OK(pa_step_begin());
  run(measure);
  OK(pa_step_end());
  run(race);
  REQUIRE(standin_devices_set() == 2 && standin_calls("aclrtSetDevice") == 1);
  return 0;
}
