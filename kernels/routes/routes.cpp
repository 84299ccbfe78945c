// The operations of ops.py on a CPU; by_cpp.py calls them. Each takes one position at a time through all of its
// stages, while that position's rows are in the first-level cache. Sums are in float32, and their order does not
// depend on the number of threads.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

namespace {

struct bfloat16 {
  uint16_t bits;
};

inline float load(float value) { return value; }
inline float load(bfloat16 value) {
  uint32_t bits = uint32_t(value.bits) << 16;
  float result;
  std::memcpy(&result, &bits, 4);
  return result;
}

inline void store(float& place, float value) { place = value; }
inline void store(bfloat16& place, float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, 4);
  place.bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to the nearest even
}

using Floats = std::vector<float>;
template <class T>
using Rows = std::vector<const T*>;

#define FOR_COLUMNS _Pragma("omp simd") for (int c = 0; c < width; c++)

// ---- Nearly all the time goes into these two. They take four rows in one pass, and then the rest.

template <int N, class T>
inline void add_some(float* __restrict total, const T* const* rows, const float* factors, int width) {
  const T *r0 = rows[0], *r1 = rows[N > 1], *r2 = rows[N > 2 ? 2 : 0], *r3 = rows[N - 1];
  const float f0 = factors[0], f1 = factors[N > 1], f2 = factors[N > 2 ? 2 : 0], f3 = factors[N - 1];
  FOR_COLUMNS {
    float sum = total[c] + f0 * load(r0[c]);
    if (N > 1) sum += f1 * load(r1[c]);
    if (N > 2) sum += f2 * load(r2[c]);
    if (N > 3) sum += f3 * load(r3[c]);
    total[c] = sum;
  }
}

// total += sum_j factors_j * rows_j
template <class T>
void add_rows(float* total, const T* const* rows, const float* factors, int count, int width) {
  for (; count >= 4; count -= 4, rows += 4, factors += 4) add_some<4>(total, rows, factors, width);
  if (count == 3) add_some<3>(total, rows, factors, width);
  if (count == 2) add_some<2>(total, rows, factors, width);
  if (count == 1) add_some<1>(total, rows, factors, width);
}

template <int N, class T>
inline void dot_some(float* dots, const float* x, const T* const* rows, int width) {
  const T *r0 = rows[0], *r1 = rows[N > 1], *r2 = rows[N > 2 ? 2 : 0], *r3 = rows[N - 1];
  float d0 = 0, d1 = 0, d2 = 0, d3 = 0;
#pragma omp simd reduction(+ : d0, d1, d2, d3)
  for (int c = 0; c < width; c++) {
    d0 += x[c] * load(r0[c]);
    if (N > 1) d1 += x[c] * load(r1[c]);
    if (N > 2) d2 += x[c] * load(r2[c]);
    if (N > 3) d3 += x[c] * load(r3[c]);
  }
  const float all[] = {d0, d1, d2, d3};
  std::copy_n(all, N, dots);
}

// dots_j = <x, rows_j>
template <class T>
void dot_rows(float* dots, const float* x, const T* const* rows, int count, int width) {
  for (; count >= 4; count -= 4, rows += 4, dots += 4) dot_some<4>(dots, x, rows, width);
  if (count == 3) dot_some<3>(dots, x, rows, width);
  if (count == 2) dot_some<2>(dots, x, rows, width);
  if (count == 1) dot_some<1>(dots, x, rows, width);
}

// ---- The sources and the router

struct Shape {
  int threads, batch, length, width, count;
  int64_t positions() const { return int64_t(batch) * length; }
};

template <class T>
Rows<T> rows_of(const T* matrix, int count, int width) {
  Rows<T> rows(matrix ? count : 0);
  for (size_t j = 0; j < rows.size(); j++) rows[j] = matrix + j * width;
  return rows;
}

// What one position reads: source j is (rows_j - means_j) * rstds_j. Each thread has its own.
template <class T>
struct Reading {
  Shape shape;
  const T* const* sources;
  const float* moments;
  int rate;
  Rows<T> rows = Rows<T>(shape.count);
  Floats means = Floats(shape.count, 0), rstds = Floats(shape.count, 1), factors = Floats(shape.count);
  int present = 0;  // all of the sources, or none before the first whole chunk

  void seek(int64_t position) {
    const int64_t each = shape.length / rate, index = (position % shape.length + 1) / rate - 1;
    const int64_t row = position / shape.length * each + index, all = shape.batch * each;
    present = index < 0 ? 0 : shape.count;
    for (int j = 0; j < present; j++) {
      rows[j] = sources[j] + row * shape.width;
      if (moments) means[j] = moments[2 * j * all + row], rstds[j] = moments[(2 * j + 1) * all + row];
    }
  }

  void mix(float* total, const float* weights) {
    float offset = 0;
    for (int j = 0; j < present; j++) factors[j] = weights[j] * rstds[j], offset -= factors[j] * means[j];
    std::fill_n(total, shape.width, offset);
    add_rows(total, rows.data(), factors.data(), present, shape.width);
  }

  // `sum` is that of x.
  void dot(float* dots, const float* x, float sum) {
    std::fill_n(dots, shape.count, 0.f);
    dot_rows(dots, x, rows.data(), present, shape.width);
    for (int j = 0; j < present; j++) dots[j] = (dots[j] - means[j] * sum) * rstds[j];
  }
};

inline float normal_cdf(float x) { return 0.5f + 0.5f * std::erf(x * 0.70710678f); }
inline float normal_density(float x) { return 0.39894228f * std::exp(-0.5f * x * x); }

template <class T>
void weigh(float* weights, float* activations, const float* hidden, const T* second, const T* bias, bool softmax,
           int count) {
  for (int k = 0; k < count; k++) activations[k] = hidden[k] * normal_cdf(hidden[k]);
  for (int j = 0; j < count; j++) {
    float logit = bias ? load(bias[j]) : 0;
    for (int k = 0; k < count; k++) logit += load(second[j * count + k]) * activations[k];
    weights[j] = logit;
  }
  if (!softmax) return;
  float peak = *std::max_element(weights, weights + count), total = 0;
  for (int j = 0; j < count; j++) total += weights[j] = std::exp(weights[j] - peak);
  for (int j = 0; j < count; j++) weights[j] /= total;
}

// From the gradient of the weights, which it overwrites, to that of the hidden layer. Adds to `by_tail`.
template <class T>
void weigh_backward(float* by_hidden, float* by_tail, float* by_logit, const float* hidden, const float* weights,
                    const T* second, bool softmax, int count) {
  if (softmax) {
    float mean = 0;
    for (int j = 0; j < count; j++) mean += weights[j] * by_logit[j];
    for (int j = 0; j < count; j++) by_logit[j] = weights[j] * (by_logit[j] - mean);
  }
  for (int k = 0; k < count; k++) {
    float cdf = normal_cdf(hidden[k]), by_activation = 0;
    for (int j = 0; j < count; j++) {
      by_activation += by_logit[j] * load(second[j * count + k]);
      by_tail[j * count + k] += by_logit[j] * hidden[k] * cdf;
    }
    by_tail[count * count + k] += by_logit[k];
    by_hidden[k] = by_activation * (cdf + hidden[k] * normal_density(hidden[k]));
  }
}

template <class T>
void load_row(float* values, const T* row, int width) {
  FOR_COLUMNS values[c] = load(row[c]);
}

template <class T>
void store_row(T* row, const float* values, int width) {
  FOR_COLUMNS store(row[c], values[c]);
}

// out = base + sum_j factors_j * rows_j, for one position. `total` is scratch.
template <class T>
void sum_onto(T* out, const T* base, float* total, const T* const* rows, const float* factors, int count, int width) {
  base ? load_row(total, base, width) : (void)std::fill_n(total, width, 0.f);
  add_rows(total, rows, factors, count, width);
  store_row(out, total, width);
}

// ---- The operations

template <class T>
void route(Shape shape, const T* x, const T* const* sources, const float* moments, int rate, const T* first,
           const T* second, const T* bias, int softmax, const float* scale, const float* shift, T* out, float* hidden,
           float* weights) {
  const int width = shape.width, count = shape.count;
  const Rows<T> router = rows_of(first, count, width);
#pragma omp parallel num_threads(shape.threads)
  {
    Reading<T> reading{shape, sources, moments, rate};
    Floats input_row(width), total_row(width), activations(count);
    float *input = input_row.data(), *total = total_row.data();
#pragma omp for schedule(static) nowait
    for (int64_t p = 0; p < shape.positions(); p++) {
      load_row(input, x + p * width, width);
      if (first) {
        dot_rows(hidden + p * count, input, router.data(), count, width);
        weigh(weights + p * count, activations.data(), hidden + p * count, second, bias, softmax, count);
      }
      reading.seek(p);
      reading.mix(total, weights + p * count);
      if (scale) FOR_COLUMNS total[c] = input[c] + scale[c] * total[c] + shift[c];
      store_row(out + p * width, total, width);
    }
  }
}

// Parameters' gradients are summed over at most this many parts of the positions, and then over the parts.
constexpr int MOST_PARTS = 64;
// Positions whose router inputs are kept in the cache for the gradient of `first`.
constexpr int BLOCK = 8;

template <class T>
void route_backward(Shape shape, const T* grad, const T* base, const T* x, const T* const* sources,
                    const float* moments, int rate, const float* hidden, const float* weights, const T* first,
                    const T* second, int softmax, const float* scale, T* by_x, T* by_first, T* by_tail,
                    float* by_channel) {
  const int width = shape.width, count = shape.count, tail_size = count * (count + 1);
  const int64_t positions = shape.positions(), span = std::max<int64_t>(64, (positions - 1) / MOST_PARTS + 1);
  const int64_t parts = (positions + span - 1) / span, size = (2 + count) * width + tail_size;
  const Rows<T> router = rows_of(first, count, width);
  Floats sums(std::max<int64_t>(parts, 1) * size);
#pragma omp parallel num_threads(shape.threads)
  {
    Reading<T> reading{shape, sources, moments, rate};
    Floats inner_row(width), total_row(width), dots(count), by_hidden(BLOCK * count);
    float *inner = inner_row.data(), *total = total_row.data();
#pragma omp for schedule(static)
    for (int64_t part = 0; part < parts; part++) {
      float *by_scale = &sums[part * size], *by_shift = by_scale + width, *first_sums = by_shift + width;
      const int64_t end = std::min(positions, (part + 1) * span);
      for (int64_t start = part * span; start < end; start += BLOCK) {
        const int held = std::min<int64_t>(BLOCK, end - start);
        for (int i = 0; i < held; i++) {
          const int64_t p = start + i;
          float sum = 0;
          reading.seek(p);
          load_row(inner, grad + p * width, width);
          if (scale) {
            reading.mix(total, weights + p * count);
#pragma omp simd reduction(+ : sum)
            for (int c = 0; c < width; c++) {
              by_scale[c] += inner[c] * total[c];
              by_shift[c] += inner[c];
              sum += inner[c] *= scale[c];
            }
          }
          if (!first) continue;
          reading.dot(dots.data(), inner, sum);
          weigh_backward(&by_hidden[i * count], first_sums + count * width, dots.data(), hidden + p * count,
                         weights + p * count, second, softmax, count);
          sum_onto(by_x + p * width, base ? base + p * width : base, total, router.data(), &by_hidden[i * count], count,
                   width);
        }
        for (int j = 0; by_first && j < count; j++) {
          const T* inputs[BLOCK];
          float factors[BLOCK];
          for (int i = 0; i < held; i++) inputs[i] = x + (start + i) * width, factors[i] = by_hidden[i * count + j];
          add_rows(first_sums + j * width, inputs, factors, held, width);
        }
      }
    }
#pragma omp for schedule(static) nowait
    for (int64_t start = 0; start < size; start += 256)
      for (int64_t part = 1; part < parts; part++)
        for (int64_t i = start; i < std::min(size, start + 256); i++) sums[i] += sums[part * size + i];
  }
  if (by_channel) store_row(by_channel, &sums[0], 2 * width);
  if (by_first) store_row(by_first, &sums[2 * width], count * width);
  if (by_tail) store_row(by_tail, &sums[(2 + count) * width], tail_size);
}

template <class T>
void route_sum(Shape shape, const T* const* states, const float* weights, const T* base, T* out) {
  const int width = shape.width, count = shape.count;
#pragma omp parallel num_threads(shape.threads)
  {
    Floats total(width);
    Rows<T> rows(count);
#pragma omp for schedule(static) nowait
    for (int64_t p = 0; p < shape.positions(); p++) {
      for (int j = 0; j < count; j++) rows[j] = states[j] + p * width;
      sum_onto(out + p * width, base ? base + p * width : base, total.data(), rows.data(), weights + p * count, count,
               width);
    }
  }
}

template <class T>
void route_gather(Shape shape, int readers, const T* const* grads, const float* weights, const float* scales, int rate,
                  T* out) {
  const int width = shape.width, count = shape.count;
  const int64_t each = shape.length / rate, all = shape.batch * each;
#pragma omp parallel num_threads(shape.threads)
  {
    Floats scaled(size_t(readers) * width), totals(size_t(count) * width), factors(readers);
    const Rows<float> rows = rows_of(scaled.data(), readers, width);
#pragma omp for schedule(static) nowait
    for (int64_t row = 0; row < all; row++) {
      std::fill(totals.begin(), totals.end(), 0.f);
      const int64_t start = (row % each + 1) * rate - 1;
      for (int64_t t = start; t < std::min<int64_t>(start + rate, shape.length); t++) {
        const int64_t p = row / each * shape.length + t;
        for (int i = 0; i < readers; i++) {
          const T* grad = grads[i] + p * width;
          FOR_COLUMNS scaled[i * width + c] = load(grad[c]) * scales[i * width + c];
        }
        for (int j = 0; j < count; j++) {
          for (int i = 0; i < readers; i++) factors[i] = weights[(p * readers + i) * count + j];
          add_rows(&totals[j * width], rows.data(), factors.data(), readers, width);
        }
      }
      for (int j = 0; j < count; j++) store_row(out + (j * all + row) * width, &totals[j * width], width);
    }
  }
}

template <class T>
void route_moments(Shape shape, const T* const* sources, float eps, float* out) {
  const int width = shape.width;
  const int64_t all = shape.positions();
#pragma omp parallel for num_threads(shape.threads) schedule(static)
  for (int64_t row = 0; row < all; row++) {
    for (int j = 0; j < shape.count; j++) {
      const T* values = sources[j] + row * width;
      float mean = 0, squares = 0;
#pragma omp simd reduction(+ : mean)
      for (int c = 0; c < width; c++) mean += load(values[c]);
      mean /= width;
#pragma omp simd reduction(+ : squares)
      for (int c = 0; c < width; c++) squares += (load(values[c]) - mean) * (load(values[c]) - mean);
      out[2 * j * all + row] = mean;
      out[(2 * j + 1) * all + row] = 1 / std::sqrt(squares / width + eps);
    }
  }
}

}  // namespace

// The address of each operation for each type, as NAME_TYPE.
#define EXPORT(name)                                 \
  extern "C" const auto name##_float = &name<float>; \
  extern "C" const auto name##_bfloat16 = &name<bfloat16>;
EXPORT(route)
EXPORT(route_backward)
EXPORT(route_sum)
EXPORT(route_gather)
EXPORT(route_moments)
