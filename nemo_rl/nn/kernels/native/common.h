// What the kernels share: the CPU's vector type, and arithmetic on one row of floats.
//
// Nothing here is specific to one instruction set. The compiler maps `vector` and the loops marked `omp simd` onto the
// registers of the machine that it runs on.

#pragma once

#include <stdint.h>

#if defined(__AVX512F__)
#pragma GCC target("prefer-vector-width=512")
#define LANES 16
#define REGISTERS 32
#elif defined(__AVX__)
#define LANES 8
#define REGISTERS 16
#elif defined(__aarch64__)
#define LANES 4
#define REGISTERS 32
#else
#define LANES 4
#define REGISTERS 16
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 24")
#define FLOATS_PER_CACHE_LINE 16

typedef int64_t size;  // Python passes every integer as one of these
typedef float vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));

INLINE size least(size first, size second) { return first < second ? first : second; }

INLINE vector load(const float *values) {
    vector loaded = *(const vector *)values;
#ifdef __AVX__
    __asm__("" : "+v"(loaded));  // keeps it in a register; gcc would load it again for each use
#endif
    return loaded;
}

INLINE void prefetch(const float *values) { __builtin_prefetch(values, 0, 2); }

// e^x, to within two units in the last place. Unlike the C library's, the compiler can vectorise it.
// It is 0 below -87, stays at e^88 above 88, and is NaN for NaN.
INLINE float exponential(float x) {
    // Write x as n ln(2) + r, with a whole number n and a small r. Then e^x = 2^n e^r.
    const float rounder = 0x1.8p23f;  // adding this rounds a float to a whole number, which ends up in its low bits
    float bounded = x > 88.0f ? 88.0f : x;
    union { float value; uint32_t bits; } rounded = {bounded * 1.44269504f + rounder}, power_of_two;
    float n = rounded.value - rounder;
    float r = bounded - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;  // ln(2) in two parts, for precision
    power_of_two.bits = (rounded.bits + 127) << 23;

    float series = 1.0f / 5040;  // Taylor's, by Horner's rule
    series = series * r + 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    return x < -87.0f ? 0.0f : series * power_of_two.value;
}

INLINE float maximum_of(const float *values, size count) {
    float maximum = -__builtin_inff();
#pragma omp simd reduction(max : maximum)
    for (size i = 0; i < count; i++) maximum = values[i] > maximum ? values[i] : maximum;
    return maximum;
}

// RMSNorm of one row, which may be normalised in place. Returns the inverse of its root mean square.
INLINE float normalise_row(float *output, const float *input, const float *weight, size width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (size i = 0; i < width; i++) squares += input[i] * input[i];
    float inverse_rms = 1 / __builtin_sqrtf(squares / width + eps);
#pragma omp simd
    for (size i = 0; i < width; i++) output[i] = input[i] * inverse_rms * weight[i];
    return inverse_rms;
}

// RoPE on the first `rotary_dim` values of one head, which may be rotated in place. A `direction` of -1 rotates back.
INLINE void rotate_head(
    float *output, const float *input, const float *cos, const float *sin, size rotary_dim, float direction
) {
    size half = rotary_dim / 2;
#pragma omp simd
    for (size i = 0; i < half; i++) {
        float first = input[i];
        float second = input[half + i];
        output[i] = first * cos[i] - second * sin[i] * direction;
        output[half + i] = second * cos[i] + first * sin[i] * direction;
    }
}
