/* A stand-in for the CANN runtime, for tests only: the ACL calls that test programs make, and the
 * controls that a real runtime lacks. */
#ifndef STANDIN_H
#define STANDIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

int aclInit(const char *config);
int aclFinalize(void);
int aclrtSetDevice(int32_t device);
int aclrtGetDevice(int32_t *device);
int aclrtResetDevice(int32_t device);
int aclrtMalloc(void **memory, size_t bytes, int policy);
int aclrtFree(void *memory);
int aclrtMallocHost(void **memory, size_t bytes);
int aclrtCreateStream(void **stream);

/* As an error code, makes the function throw std::runtime_error, or an int. */
enum { STANDIN_THROW = -1, STANDIN_THROW_INT = -2 };

/* Lets `skip` calls of `function` pass, and makes the next one return `code`. */
void standin_fail(const char *function, int code, long skip);

/* How often a function has been called. */
long standin_calls(const char *function);

/* One bit for each device that has ever been set. */
unsigned standin_devices_set(void);

/* Queues an operator on a stream (NULL is the default one), and returns at once. */
void standin_launch(void *stream, long microseconds);

/* Makes aclrtMemcpyAsync an operator: it holds its caller for `launch_us`, and then its stream for
 * `device_us`. Under torch_npu the caller is the task queue's thread. */
void standin_set_copy_time(long launch_us, long device_us);

/* Says that streams are, or are no longer, being captured into a graph. */
void standin_set_capturing(int capturing);

#ifdef __cplusplus
}
#endif

#endif
