// RMSNorm, RoPE, SwiGLU and the log-softmax, forward and backward. Each reads its inputs from memory once.
// `layers.py` calls them, and `../plain.py` says what they compute. A matrix without a stride is contiguous.

#include "common.h"

// `inverse_rms` is [rows], for the backward. It may be null.
void rms_norm(
    float *output, float *inverse_rms, const float *input, const float *weight, size rows, size width, float eps
) {
#pragma omp parallel for if (rows > 64)
    for (size row = 0; row < rows; row++) {
        float factor = normalise_row(output + row * width, input + row * width, weight, width, eps);
        if (inverse_rms) inverse_rms[row] = factor;
    }
}

// Adds the weight's gradient from each `block_rows` rows to one row of `weight_gradients`. Summing those is left to the
// caller, so that the result does not depend on the number of threads.
void rms_norm_backward(
    float *input_gradient, float *weight_gradients, const float *output_gradient, const float *input,
    const float *weight, const float *inverse_rms, size rows, size width, size block_rows
) {
#pragma omp parallel for schedule(static, block_rows)
    for (size row = 0; row < rows; row++) {
        const float *gradient = output_gradient + row * width;
        const float *states = input + row * width;
        float *weight_gradient = weight_gradients + row / block_rows * width;
        float factor = inverse_rms[row];

        float along_states = 0;  // the part of the gradient that would only change the row's length
#pragma omp simd reduction(+ : along_states)
        for (size i = 0; i < width; i++) along_states += gradient[i] * weight[i] * (states[i] * factor);
        along_states /= width;
#pragma omp simd
        for (size i = 0; i < width; i++) {
            float normalised = states[i] * factor;
            input_gradient[row * width + i] = factor * (gradient[i] * weight[i] - normalised * along_states);
            weight_gradient[i] += gradient[i] * normalised;
        }
    }
}

// `input` is [batch, rows, heads, dim], and `cos` and `sin` are [rows, rotary_dim]. The backward has `direction` -1.
void rope(
    float *output, const float *input, const float *cos, const float *sin,
    size batch, size rows, size heads, size dim, size rotary_dim, float direction
) {
#pragma omp parallel for
    for (size token = 0; token < batch * rows; token++) {
        size angles = token % rows * rotary_dim;
        for (size head = 0; head < heads; head++) {
            size start = (token * heads + head) * dim;
            rotate_head(output + start, input + start, cos + angles, sin + angles, rotary_dim, direction);
            for (size i = rotary_dim; i < dim; i++) output[start + i] = input[start + i];
        }
    }
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

// The rows of `gate` and of `up` are `stride` floats apart.
void swiglu(float *output, const float *gate, const float *up, size rows, size width, size stride) {
#pragma omp parallel for
    for (size row = 0; row < rows; row++) {
#pragma omp simd
        for (size i = 0; i < width; i++) {
            float gate_value = gate[row * stride + i];
            output[row * width + i] = gate_value * sigmoid(gate_value) * up[row * stride + i];
        }
    }
}

// Overwrites `gate` and `up` with their gradients.
void swiglu_backward(float *gate, float *up, const float *output_gradient, size rows, size width, size stride) {
#pragma omp parallel for
    for (size row = 0; row < rows; row++) {
#pragma omp simd
        for (size i = 0; i < width; i++) {
            float gradient = output_gradient[row * width + i];
            float gate_value = gate[row * stride + i];
            float opening = sigmoid(gate_value);
            gate[row * stride + i] = gradient * up[row * stride + i] * opening * (1 + gate_value * (1 - opening));
            up[row * stride + i] = gradient * gate_value * opening;
        }
    }
}

// A row's sums are taken in float over blocks of this many logits, and in double over the blocks.
#define SUM_BLOCK 1024

// With z = (logit - maximum) * scale, writes each row's maximum, its sum of e^z, and the mean of z under the softmax.
void softmax_statistics(
    float *maxima, float *sums, float *means, const float *logits, size rows, size width, float scale
) {
#pragma omp parallel for
    for (size row = 0; row < rows; row++) {
        const float *values = logits + row * width;
        float maximum = maximum_of(values, width);
        double sum = 0;
        double weighted_sum = 0;
        for (size start = 0; start < width; start += SUM_BLOCK) {
            size end = least(width, start + SUM_BLOCK);
            float block_sum = 0;
            float block_weighted_sum = 0;
#pragma omp simd reduction(+ : block_sum, block_weighted_sum)
            for (size i = start; i < end; i++) {
                float z = (values[i] - maximum) * scale;
                float weight = exponential(z);
                block_sum += weight;
                block_weighted_sum += weight == 0 ? 0 : weight * z;  // z may be -inf
            }
            sum += block_sum;
            weighted_sum += block_weighted_sum;
        }
        maxima[row] = maximum;
        sums[row] = sum;
        means[row] = weighted_sum / sum;
    }
}

// Overwrites each logit with e^z * (offset + slope * z), where z is as above. `offsets` and `slopes` are [rows].
void softmax_backward(
    float *logits, const float *maxima, const float *offsets, const float *slopes, size rows, size width, float scale
) {
#pragma omp parallel for
    for (size row = 0; row < rows; row++) {
        float *values = logits + row * width;
        float maximum = maxima[row];
        float offset = offsets[row];
        float slope = slopes[row];
#pragma omp simd
        for (size i = 0; i < width; i++) {
            float z = (values[i] - maximum) * scale;
            float weight = exponential(z);
            values[i] = weight == 0 ? 0 : weight * (offset + slope * z);
        }
    }
}
