/* Opens the library with dlopen and closes it without a shutdown. What it has left behind (fork and
 * exit handlers, a thread's last error) must not point at unmapped code. */
#include <dlfcn.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "hazard.h"

#define FOUND(name) ((__typeof__(&name))dlsym(library, #name))

static void *use_and_close(void *path) {
  pa_module module;
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  REQUIRE(library != NULL);
  start_device();
  OK(FOUND(pa_init)(NULL));
  OK(FOUND(pa_module_register)("a", &module));
  OK(FOUND(pa_step_begin)());
  OK(FOUND(pa_forward_begin)(module));
  OK(FOUND(pa_forward_end)(module));
  OK(FOUND(pa_step_end)());
  REQUIRE(FOUND(pa_step_end)() == PA_ERROR_ORDER);
  REQUIRE(dlclose(library) == 0);
  return NULL;
}

int main(int count, char **arguments) {
  pthread_t thread;
  int status;
  REQUIRE(count == 2);
  REQUIRE(pthread_create(&thread, NULL, use_and_close, arguments[1]) == 0);
  REQUIRE(pthread_join(thread, NULL) == 0);
  if (fork() == 0) exit(0);
  REQUIRE(wait(&status) > 0 && status == 0);
  return 0;
}
