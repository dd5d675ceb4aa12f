/* A job that has no standard output, a closed pipe for standard error, and then closes every descriptor. */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "hazard.h"

int main(int count, char **arguments) {
  pa_module a = 0;
  int ends[2], own[16];
  struct stat written;
  REQUIRE(count == 2 && pipe(ends) == 0 && dup2(ends[1], 2) == 2);
  close(ends[0]);
  close(ends[1]);
  close(1);
  start_device();
  OK(pa_init(NULL));
  OK(pa_module_register("a", &a));
  one_step(a);
  REQUIRE(write(1, "not for the capture", 19) == -1);
  one_step(a);

  for (int descriptor = 3; descriptor < 16; ++descriptor) close(descriptor);
  for (int place = 0; place < 16; ++place) own[place] = open(arguments[1], O_CREAT | O_WRONLY, 0600);
  OK(pa_step_begin());
  FAILS(pa_step_end(), PA_ERROR_FAILED, "closed");
  OK(pa_shutdown());
  for (int place = 0; place < 16; ++place) REQUIRE(fstat(own[place], &written) == 0 && written.st_size == 0);
  return 0;
}
