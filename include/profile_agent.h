/*
 * profile-agent: time and memory per module and step, for C and C++ trainers.
 *
 * Every call is safe from any thread and in any order: misuse returns an error and changes nothing.
 * A pointer must be NULL or valid. Strings are UTF-8 and are copied. No call throws or exits.
 * In the child of a fork() after pa_init(), the calls succeed and do nothing.
 *
 * Generated from src/ffi by `UPDATE_HEADER=1 cargo test --test header`. Do not edit.
 */

#ifndef PROFILE_AGENT_H
#define PROFILE_AGENT_H

#include <stddef.h>
#include <stdint.h>

/* A count of bytes that is not known. */
#define PA_UNKNOWN UINT64_MAX

// What a call did. After any status but PA_OK, pa_last_error() says why.
typedef enum pa_status {
  PA_OK = 0,
  // A null pointer, invalid UTF-8, text past its limit, or an unknown module.
  PA_ERROR_ARGUMENT = 1,
  // The call is out of order.
  PA_ERROR_ORDER = 2,
  // A setting or a description makes no sense.
  PA_ERROR_CONFIG = 3,
  // The buffer is too short.
  PA_ERROR_BUFFER = 4,
  // There is no proposal, or none yet.
  PA_ERROR_NO_PROPOSAL = 5,
  // The device, a callback or the disk failed. The agent has logged one line and switched off;
  // later calls succeed and do nothing.
  PA_ERROR_FAILED = 6,
} pa_status;

// An allocator's counters. Each arrives as PA_UNKNOWN; leave it so if it is not counted.
typedef struct pa_memory {
  // In live tensors.
  uint64_t allocated_bytes;
  // The most that was allocated since the last reset_peak.
  uint64_t peak_allocated_bytes;
  // Taken from the device, cached blocks included.
  uint64_t reserved_bytes;
  // The most that was reserved since the last reset_peak.
  uint64_t peak_reserved_bytes;
} pa_memory;

// A trainer's own view of its device. Start from zeros: what is left 0 or NULL stays the back
// end's. A callback returns 0; any other result, or an exception, switches the agent off.
// Callbacks run on the thread that called the agent, one at a time, and cannot call the agent.
typedef struct pa_callbacks {
  // Passed to each callback. It must stay valid until pa_shutdown().
  void *user_data;
  // Returns once all work queued so far has run, the trainer's own queues included.
  int (*synchronize)(void *user_data);
  // Fills in the counters.
  int (*read_memory)(void *user_data, struct pa_memory *memory);
  // Lowers both peaks to the current values. Without it, peaks are ignored.
  int (*reset_peak)(void *user_data);
  // The device's name, for the capture.
  const char *device_name;
  // The device's memory, which is the planner's default limit.
  uint64_t total_bytes;
} pa_callbacks;

// A registered module, valid until pa_shutdown(). Never 0.
typedef uint32_t pa_module;

// A module's place in the model: one of the PA_KIND_ values.
typedef uint32_t pa_module_kind;

// A tensor's shape and type.
typedef struct pa_tensor {
  // One size for each dimension.
  const uint64_t *shape;
  size_t dimensions;
  // As PyTorch spells it, such as "bfloat16". May be NULL.
  const char *dtype;
} pa_tensor;

// A collective or a pipeline transfer. Start from zeros: only `kind` is required.
typedef struct pa_collective {
  // "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send" or "recv".
  const char *kind;
  // A name that is the same on all members of the group, and on no other group.
  const char *group;
  uint32_t group_size;
  // For "send" and "recv", the global rank at the other end.
  uint32_t peer;
  // The size of the message on this rank.
  uint64_t bytes;
  // Not 0 if it overlaps with compute.
  int asynchronous;
  // The part of a layer that calls it: "attention" or "mlp".
  const char *part;
  const struct pa_tensor *inputs;
  size_t input_count;
  const struct pa_tensor *outputs;
  size_t output_count;
} pa_collective;

// A collective that has begun.
typedef uint64_t pa_ticket;

// Not said. The planner then goes by the module's path.
#define PA_KIND_UNKNOWN 0

// A whole model chunk, around its blocks.
#define PA_KIND_ROOT 1

// A block before the layers, such as the embedding.
#define PA_KIND_HEAD 2

// A dense transformer layer.
#define PA_KIND_LAYER 3

// A layer with experts.
#define PA_KIND_MOE_LAYER 4

// A placeholder layer that does no work.
#define PA_KIND_NOOP_LAYER 5

// A multi-token prediction layer.
#define PA_KIND_MTP_LAYER 6

// The final norm.
#define PA_KIND_NORM 7

// A block after the layers, such as the output layer.
#define PA_KIND_TAIL 8

// The loss.
#define PA_KIND_LOSS 9

// Anything else, such as a part of a layer.
#define PA_KIND_OTHER 10

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, as in "0.1.0".
const char *pa_version(void);

// Starts the agent. It touches no device, so it may come before aclInit().
//
// `config_json` is NULL or a JSON object. Its keys are output, module_steps, timed_steps,
// start_step, ranks, stop, run_id, memory_limit, max_size, backend, timing, log, rank and world_size. A key
// that is left out comes from its PROFILE_AGENT_ variable. With no output folder in either, this
// and all later calls succeed and do nothing.
enum pa_status pa_init(const char *config_json);

// Writes out what was captured and ends the session. pa_init() may follow.
enum pa_status pa_shutdown(void);

// Supplies the trainer's own synchronize and counters, or with NULL withdraws them. The struct is
// copied. Call it after pa_init() and outside a window.
enum pa_status pa_set_callbacks(const struct pa_callbacks *callbacks);

// Names the aclrtStream on which timing by events records. NULL, the default, is the default stream.
enum pa_status pa_set_stream(void *stream);

// Says what is being trained, and how. Later calls add to earlier ones.
//
//     {"model": {"num_layers": 32, "hidden_size": 4096, "seq_length": 4096, "dtype": "bf16"},
//      "layout": {"tp": 2, "pp": 4, "dp": 1, "mbs": 1, "recompute": 0},
//      "global_batch_size": 64, "stage": 0}
//
// docs/c-api.md lists the keys. An unknown one is an error.
enum pa_status pa_job_describe(const char *json);

// Gives the handle for a dotted path, such as "decoder.layers.7"; the same path gives the same
// handle. Number layers over the whole model, from 0, whichever stage holds them.
enum pa_status pa_module_register(const char *path, pa_module *out);

// Says what a module is, the size of its parameters on this rank (or PA_UNKNOWN), and which of the
// rank's model chunks holds it (0 without virtual stages).
enum pa_status pa_module_describe(pa_module module,
                                  pa_module_kind kind,
                                  uint64_t parameter_bytes,
                                  uint32_t chunk);

// Says what a module takes and returns.
enum pa_status pa_module_shapes(pa_module module,
                                const struct pa_tensor *inputs,
                                size_t input_count,
                                const struct pa_tensor *outputs,
                                size_t output_count);

// Begins a training step: all of its micro-batches and the optimizer. The window opens here, on the
// calling thread's device; until that thread has one, steps are only counted.
enum pa_status pa_step_begin(void);

// Ends the step and writes it to the capture. A scope that is still open is dropped, and reported.
enum pa_status pa_step_end(void);

// Says that the open step makes no update, as after an overflow.
enum pa_status pa_step_skipped(void);

// Says which micro-batch of the step, from 0, the scopes that begin from now on belong to.
enum pa_status pa_micro_batch(uint32_t index);

// Begins a module's forward pass. Scopes may nest, overlap, and end on another thread.
enum pa_status pa_forward_begin(pa_module module);

// Ends a module's forward pass. What it has allocated and not freed counts as its activations.
enum pa_status pa_forward_end(pa_module module);

// Begins a module's backward pass.
enum pa_status pa_backward_begin(pa_module module);

// Ends a module's backward pass.
enum pa_status pa_backward_end(pa_module module);

// Begins a forward pass that is repeated for the backward pass, inside that scope or ahead of it.
enum pa_status pa_recompute_begin(pa_module module);

// Ends a repeated forward pass.
enum pa_status pa_recompute_end(pa_module module);

// Begins the optimizer's part of the step.
enum pa_status pa_optimizer_begin(void);

// Ends the optimizer's part of the step. Several parts in one step add up.
enum pa_status pa_optimizer_end(void);

// Call this just before a collective is launched. It is charged to the innermost open module.
enum pa_status pa_collective_begin(const struct pa_collective *collective, pa_ticket *out);

// Call this once a collective is launched, or for an asynchronous one, once it has been waited for.
enum pa_status pa_collective_end(pa_ticket ticket);

// Records that the job ran out of memory, which is a result for the planner. Call it before leaving
// the open scopes. `message` may be NULL, and in any encoding.
enum pa_status pa_out_of_memory(const char *message);

// 1 if the setting `stop` asks the job to end now, else 0. All ranks get 1 after the same step.
int pa_should_stop(void);

// Copies the proposal for the next run, the document in next.json, once the window has closed.
//
// `*needed`, unless NULL, gets its size with the final zero byte, or 0 when there is none. If that
// is more than `capacity`, the status is PA_ERROR_BUFFER; so pass NULL and 0 to ask for the size.
// After any failure `json` holds an empty string.
enum pa_status pa_next_config(char *json, size_t capacity, size_t *needed);

// Why this thread's last failed call failed, in UTF-8; empty if none has. Never NULL. The text
// stays until this thread's next failure.
const char *pa_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PROFILE_AGENT_H */
