// Trains a small GPT on the CPU, on one rank or on two pipeline stages, and tells the agent all
// that the planner needs. Without PROFILE_AGENT_OUTPUT the agent's calls do nothing.
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <optional>
#include <profile_agent.hpp>
#include <string>

#include "model.hpp"

namespace pa = profile_agent;

namespace {

constexpr int kGlobalBatch = 8;
constexpr const char *kUsage =
    "usage: train [--steps N] [--layers N] [--micro-batch-size 1|2|4|8] [--pp 1|2] [--recompute 0|1]\n";

struct Options {
  int steps = 100, layers = 4, mbs = 2, pp = 1, recompute = 0;
};

std::optional<Options> parse(int count, char **arguments) {
  Options o;
  const std::map<std::string, int *> flags = {{"--steps", &o.steps}, {"--layers", &o.layers},
                                              {"--pp", &o.pp},       {"--micro-batch-size", &o.mbs},
                                              {"--recompute", &o.recompute}};
  for (int i = 1; i < count; i += 2) {
    const auto flag = flags.find(arguments[i]);
    char extra;
    if (flag == flags.end() || i + 1 == count || std::sscanf(arguments[i + 1], "%d%c", flag->second, &extra) != 1) {
      return std::nullopt;
    }
  }
  const bool legal = o.mbs > 0 && kGlobalBatch % o.mbs == 0 && (o.pp == 1 || o.pp == 2) && o.layers >= o.pp &&
                     o.layers % o.pp == 0 && (o.recompute == 0 || o.recompute == 1);
  return legal ? std::optional(o) : std::nullopt;
}

// Each sequence counts up by its own stride, so the next token takes attention to predict.
Tokens sequences(int step, int first, int count, int shift) {
  Tokens tokens;
  for (int sample = first; sample < first + count; ++sample) {
    std::mt19937 random(step * kGlobalBatch + sample);
    const int start = random() % kVocabulary, stride = 1 + random() % 3;
    for (int i = 0; i < kSequence; ++i) tokens.push_back((start + stride * (i + shift)) % kVocabulary);
  }
  return tokens;
}

// ACL has no peak, and the CPU has no counters at all, so the trainer offers its pool's.
void offer_counters() {
  pa_callbacks callbacks = {};
  callbacks.user_data = &pool;
  callbacks.device_name = "example pool";
  callbacks.total_bytes = 64 << 20;
  callbacks.read_memory = [](void *data, pa_memory *memory) {
    memory->allocated_bytes = static_cast<Pool *>(data)->allocated;
    memory->peak_allocated_bytes = static_cast<Pool *>(data)->peak;
    return 0;
  };
  callbacks.reset_peak = [](void *data) {
    static_cast<Pool *>(data)->peak = static_cast<Pool *>(data)->allocated;
    return 0;
  };
  pa_set_callbacks(&callbacks);
}

void describe_job(const Options &o, int stage) {
  char json[1024];
  std::snprintf(json, sizeof json, R"({
      "model": {"name": "example-gpt", "num_layers": %d, "hidden_size": %d, "ffn_hidden_size": %d,
                "num_attention_heads": %d, "vocab_size": %d, "seq_length": %d, "dtype": "fp32",
                "swiglu": false, "untied_embeddings": true, "flash_attention": false, "dropout": false},
      "layout": {"pp": %d, "mbs": %d, "recompute": %d}, "global_batch_size": %d, "stage": %d})",
                o.layers, kHidden, kFfnHidden, kHeads, kVocabulary, kSequence, o.pp, o.mbs, o.recompute,
                kGlobalBatch, stage);
  pa_job_describe(json);
}

// A block of the model, and the agent's handle for it.
template <typename Block>
struct Measured {
  Block block;
  pa::Module module;

  Measured(const std::string &path, pa_module_kind kind, Block block)
      : block(std::move(block)), module(path, kind, parameter_bytes()) {}

  std::uint64_t parameter_bytes() {
    std::uint64_t bytes = 0;
    for (const Weight *weight : block.weights()) bytes += weight->value.bytes();
    return bytes;
  }

  void update(int step) {
    for (Weight *weight : block.weights()) weight->adam(step);
  }
};

class Stage {
 public:
  Stage(const Options &options, int stage, int link) : options_(options), stage_(stage), link_(link) {
    const int count = options.layers / options.pp;
    if (stage == 0) embedding_.emplace("embedding", PA_KIND_HEAD, Embedding());
    for (int number = stage * count; number < (stage + 1) * count; ++number) {
      layers_.emplace_back("layers." + std::to_string(number), PA_KIND_LAYER, Layer(number));
    }
    if (stage == options.pp - 1) output_.emplace("output_layer", PA_KIND_TAIL, Output());
  }

  // One forward, one backward, with the first of two stages a micro-batch ahead. Returns the loss.
  float train(int step) {
    const pa::Step scope;
    const int micro_batches = kGlobalBatch / options_.mbs, ahead = options_.pp - 1 - stage_;
    float loss = 0;
    for (int i = 0; i < micro_batches + ahead; ++i) {
      if (i < micro_batches) loss += forward(step, i);
      if (i >= ahead) backward(step, i - ahead);
    }
    const pa::Optimizer optimizer;
    if (embedding_) embedding_->update(step);
    for (auto &layer : layers_) layer.update(step);
    if (output_) output_->update(step);
    return loss / (kGlobalBatch * kSequence);
  }

 private:
  Tokens tokens(int step, int micro_batch, int shift) const {
    return sequences(step, micro_batch * options_.mbs, options_.mbs, shift);
  }

  float forward(int step, int micro_batch) {
    pa_micro_batch(micro_batch);
    Tensor x;
    if (embedding_) {
      const pa::Forward scope(embedding_->module);
      x = embedding_->block.forward(tokens(step, micro_batch, 0));
    } else {
      x = receive();
    }
    auto &saved = in_flight_.emplace_back(layers_.size());
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      const pa::Forward scope(layers_[i].module);
      saved[i].input = std::move(x);
      x = layers_[i].block.forward(saved[i]);
      if (options_.recompute) saved[i] = {std::move(saved[i].input), {}, {}, {}, {}, {}};
    }
    if (!output_) {
      send(x);
      return 0;
    }
    const pa::Forward scope(output_->module);
    return output_->block.forward(std::move(x), tokens(step, micro_batch, 1));
  }

  void backward(int step, int micro_batch) {
    pa_micro_batch(micro_batch);
    Tensor dy;
    if (output_) {
      const pa::Backward scope(output_->module);
      dy = output_->block.backward();
    } else {
      dy = receive();
    }
    auto &saved = in_flight_.front();
    for (std::size_t i = layers_.size(); i-- > 0; saved.pop_back()) {
      if (options_.recompute) {
        const pa::Recompute scope(layers_[i].module);
        layers_[i].block.forward(saved[i]);
      }
      const pa::Backward scope(layers_[i].module);
      dy = layers_[i].block.backward(saved[i], dy);
    }
    in_flight_.pop_front();
    if (!embedding_) return send(dy);
    const pa::Backward scope(embedding_->module);
    embedding_->block.backward(tokens(step, micro_batch, 0), dy);
  }

  pa_collective transfer(const char *kind, const Tensor &tensor) const {
    pa_collective collective = {};
    collective.kind = kind;
    collective.group = "pipeline";
    collective.group_size = 2;
    collective.peer = 1 - stage_;
    collective.bytes = tensor.bytes();
    return collective;
  }

  void send(const Tensor &tensor) const {
    const pa::Collective scope(transfer("send", tensor));
    expect_all(::send(link_, tensor[0], tensor.bytes(), MSG_NOSIGNAL), tensor);
  }

  Tensor receive() const {
    Tensor tensor(options_.mbs * kSequence, kHidden);
    const pa::Collective scope(transfer("recv", tensor));
    expect_all(::recv(link_, tensor[0], tensor.bytes(), MSG_WAITALL), tensor);
    return tensor;
  }

  static void expect_all(ssize_t moved, const Tensor &tensor) {
    if (moved == ssize_t(tensor.bytes())) return;
    std::fputs("train: the other stage has gone\n", stderr);
    std::exit(1);
  }

  Options options_;
  int stage_, link_;
  std::optional<Measured<Embedding>> embedding_;
  std::vector<Measured<Layer>> layers_;
  std::optional<Measured<Output>> output_;
  std::deque<std::vector<Layer::Saved>> in_flight_;
};

void run_rank(const Options &options, int rank, int link, pid_t first_rank) {
  // A launcher's variables would say all of this. The rest comes from PROFILE_AGENT_*.
  const pa::Session session(R"({"rank": )" + std::to_string(rank) + R"(, "world_size": )" +
                            std::to_string(options.pp) + R"(, "run_id": "train-)" + std::to_string(first_rank) +
                            R"("})");
  offer_counters();
  describe_job(options, rank);
  Stage stage(options, rank, link);
  for (int step = 0; step < options.steps && !pa_should_stop(); ++step) {
    const float loss = stage.train(step);
    const bool shown = step % 20 == 0 || step == options.steps - 1;
    if (rank == options.pp - 1 && shown) std::printf("step %d loss %.6f\n", step, loss);
  }
  std::fflush(stdout);
  if (rank == 0) {
    wait(nullptr);
    const std::string next = pa::next_config();
    if (!next.empty()) std::printf("next: %s\n", next.c_str());
  }
}

}  // namespace

int main(int count, char **arguments) {
  const std::optional<Options> options = parse(count, arguments);
  if (!options) {
    std::fputs(kUsage, stderr);
    return 2;
  }
  const pid_t first_rank = getpid();
  int link[2] = {-1, -1}, rank = 0;
  if (options->pp == 2) {
    const pid_t child = socketpair(AF_UNIX, SOCK_STREAM, 0, link) == 0 ? fork() : -1;
    if (child < 0) {
      std::perror("train");
      return 1;
    }
    rank = child == 0;
    close(link[1 - rank]);
  }
  run_rank(*options, rank, link[rank], first_rank);
}
