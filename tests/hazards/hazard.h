/* What the hazard programs share. Each is judged by its exit status and by its capture. */
#ifndef HAZARD_H
#define HAZARD_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "profile_agent.h"
#include "standin.h"

#define REQUIRE(condition)                                                 \
  do {                                                                     \
    if (!(condition)) {                                                    \
      printf("%s:%d: %s does not hold\n", __FILE__, __LINE__, #condition); \
      exit(1);                                                             \
    }                                                                      \
  } while (0)

#define OK(call) REQUIRE((call) == PA_OK)

/* The call fails with this status, and its message holds this text. */
#define FAILS(call, status, text)                   \
  do {                                              \
    REQUIRE((call) == (status));                    \
    REQUIRE(strstr(pa_last_error(), text) != NULL); \
  } while (0)

enum { MIB = 1 << 20 };

/* Device 1, so that a stray call on device 0 shows. */
static inline void start_device(void) {
  REQUIRE(aclInit(NULL) == 0);
  REQUIRE(aclrtSetDevice(1) == 0);
}

static inline void one_step(pa_module module) {
  OK(pa_step_begin());
  OK(pa_forward_begin(module));
  OK(pa_forward_end(module));
  OK(pa_step_end());
}

#endif
