// A small GPT with its backward passes written out. It knows nothing of the agent.
#pragma once

#include <cmath>
#include <random>

#include "tensor.hpp"

constexpr int kVocabulary = 16, kSequence = 16, kHidden = 32, kHeads = 2, kFfnHidden = 4 * kHidden;

struct Weight {
  Tensor value, gradient, mean, variance;

  Weight(int rows, int columns, float scale, std::mt19937 &random)
      : value(rows, columns), gradient(value), mean(value), variance(value) {
    std::normal_distribution<float> normal(0, scale);
    for (float &x : value.values) x = normal(random);
  }

  Tensor times(const Tensor &x) const {
    Tensor y(x.rows, value.columns);
    for (int row = 0; row < x.rows; ++row) {
      for (int i = 0; i < x.columns; ++i) add_scaled(y[row], value[i], x[row][i], y.columns);
    }
    return y;
  }

  Tensor backward(const Tensor &x, const Tensor &dy) {
    Tensor dx(x.rows, x.columns);
    for (int row = 0; row < x.rows; ++row) {
      for (int i = 0; i < x.columns; ++i) {
        dx[row][i] = dot(dy[row], value[i], dy.columns);
        add_scaled(gradient[i], dy[row], x[row][i], dy.columns);
      }
    }
    return dx;
  }

  void adam(int step) {
    constexpr float kRate = 3e-3f, kBeta1 = 0.9f, kBeta2 = 0.99f;
    const float rate = kRate * std::sqrt(1 - std::pow(kBeta2, step + 1)) / (1 - std::pow(kBeta1, step + 1));
    for (std::size_t i = 0; i < value.values.size(); ++i) {
      float &g = gradient.values[i], &m = mean.values[i], &v = variance.values[i];
      m += (1 - kBeta1) * (g - m);
      v += (1 - kBeta2) * (g * g - v);
      value.values[i] -= rate * m / (std::sqrt(v) + 1e-8f);
      g = 0;
    }
  }
};

// Turns scores into probabilities, in place.
inline void softmax(float *scores, int count) {
  const float highest = *std::max_element(scores, scores + count);
  float sum = 0;
  for (int i = 0; i < count; ++i) sum += scores[i] = std::exp(scores[i] - highest);
  for (int i = 0; i < count; ++i) scores[i] /= sum;
}

using Tokens = std::vector<int>;

struct Embedding {
  std::mt19937 random{1};
  Weight words{kVocabulary, kHidden, 0.5f, random}, positions{kSequence, kHidden, 0.5f, random};

  std::vector<Weight *> weights() { return {&words, &positions}; }

  Tensor forward(const Tokens &tokens) const {
    Tensor y(tokens.size(), kHidden);
    for (int row = 0; row < y.rows; ++row) {
      add_scaled(y[row], words.value[tokens[row]], 1, kHidden);
      add_scaled(y[row], positions.value[row % kSequence], 1, kHidden);
    }
    return y;
  }

  void backward(const Tokens &tokens, const Tensor &dy) {
    for (int row = 0; row < dy.rows; ++row) {
      add_scaled(words.gradient[tokens[row]], dy[row], 1, kHidden);
      add_scaled(positions.gradient[row % kSequence], dy[row], 1, kHidden);
    }
  }
};

// Causal attention and a ReLU MLP, each around a residual connection.
struct Layer {
  static constexpr int kHead = kHidden / kHeads, kKey = kHidden, kValue = 2 * kHidden;

  // What one micro-batch keeps for its backward pass.
  struct Saved {
    Tensor input, qkv, probabilities, context, attended, inner;
  };

  std::mt19937 random;
  Weight qkv{kHidden, 3 * kHidden, 0.15f, random}, projection{kHidden, kHidden, 0.05f, random};
  Weight up{kHidden, kFfnHidden, 0.15f, random}, down{kFfnHidden, kHidden, 0.02f, random};

  explicit Layer(int number) : random(100 + number) {}

  std::vector<Weight *> weights() { return {&qkv, &projection, &up, &down}; }

  Tensor forward(Saved &s) const {
    const int rows = s.input.rows;
    s.qkv = qkv.times(s.input);
    s.probabilities = Tensor(rows, kHeads * kSequence);
    s.context = Tensor(rows, kHidden);
    for (int row = 0; row < rows; ++row) {
      const int seen = row % kSequence + 1, first = row + 1 - seen;
      for (int head = 0; head < kHeads; ++head) {
        const int at = head * kHead;
        float *p = s.probabilities[row] + head * kSequence;
        for (int i = 0; i < seen; ++i) p[i] = dot(s.qkv[row] + at, s.qkv[first + i] + kKey + at, kHead) * scale();
        softmax(p, seen);
        for (int i = 0; i < seen; ++i) add_scaled(s.context[row] + at, s.qkv[first + i] + kValue + at, p[i], kHead);
      }
    }
    s.attended = projection.times(s.context) + s.input;
    s.inner = up.times(s.attended);
    for (float &x : s.inner.values) x = std::max(x, 0.0f);
    return down.times(s.inner) + s.attended;
  }

  Tensor backward(const Saved &s, const Tensor &dy) {
    Tensor d_inner = down.backward(s.inner, dy);
    for (std::size_t i = 0; i < d_inner.values.size(); ++i) d_inner.values[i] *= s.inner.values[i] > 0;
    const Tensor d_attended = up.backward(s.attended, d_inner) + dy;
    const Tensor d_context = projection.backward(s.context, d_attended);
    Tensor d_qkv(dy.rows, 3 * kHidden);
    for (int row = 0; row < dy.rows; ++row) {
      const int seen = row % kSequence + 1, first = row + 1 - seen;
      for (int head = 0; head < kHeads; ++head) {
        const int at = head * kHead;
        const float *p = s.probabilities[row] + head * kSequence, *d_out = d_context[row] + at;
        const float expected = dot(d_out, s.context[row] + at, kHead);
        for (int i = 0; i < seen; ++i) {
          const float d_score = p[i] * (dot(d_out, s.qkv[first + i] + kValue + at, kHead) - expected) * scale();
          add_scaled(d_qkv[row] + at, s.qkv[first + i] + kKey + at, d_score, kHead);
          add_scaled(d_qkv[first + i] + kKey + at, s.qkv[row] + at, d_score, kHead);
          add_scaled(d_qkv[first + i] + kValue + at, d_out, p[i], kHead);
        }
      }
    }
    return qkv.backward(s.input, d_qkv) + d_attended;
  }

  static float scale() { return 1 / std::sqrt(float(kHead)); }
};

// The output layer and its cross-entropy loss.
struct Output {
  std::mt19937 random{2};
  Weight words{kHidden, kVocabulary, 0.05f, random};
  Tensor input, d_logits;

  std::vector<Weight *> weights() { return {&words}; }

  // The summed loss.
  float forward(Tensor x, const Tokens &targets) {
    input = std::move(x);
    d_logits = words.times(input);
    float loss = 0;
    for (int row = 0; row < input.rows; ++row) {
      softmax(d_logits[row], kVocabulary);
      loss -= std::log(d_logits[row][targets[row]]);
      d_logits[row][targets[row]] -= 1;
    }
    return loss;
  }

  Tensor backward() {
    const Tensor x = std::move(input), dy = std::move(d_logits);
    return words.backward(x, dy);
  }
};
