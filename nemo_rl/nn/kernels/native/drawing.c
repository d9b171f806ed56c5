// Drawing a token from each row of logits, as `draw_in_torch` of `generation/drawing.py` does.

#include "common.h"

#define BLOCK 256

// Lays `weights` along the interval from 0 to 1, and returns the index of the weight that `*uniform` falls in. That is
// never a zero. `*uniform` becomes how far into that weight it lies, and `*total` the sum of the weights.
static size invert(const float *weights, size count, double *uniform, double *total) {
    *total = 0;
    for (size i = 0; i < count; i++) *total += weights[i];
    double target = (*uniform < 1 - 0x1p-50 ? *uniform : 1 - 0x1p-50) * *total;
    double lower = 0;
    size index = 0;
    while (index < count - 1 && lower + weights[index] <= target) lower += weights[index++];
    *uniform = (target - lower) / weights[index];
    return index;
}

// `logits` is [any, width]. The other arrays have one entry for each draw.
void draw_tokens(
    size *tokens, float *logprobs, const float *logits, const size *rows, const double *uniforms, size draws, size width
) {
    size blocks = (width + BLOCK - 1) / BLOCK;
#pragma omp parallel for
    for (size draw = 0; draw < draws; draw++) {
        const float *row = logits + rows[draw] * width;
        float maximum = maximum_of(row, width);
        float block_sums[blocks];
        for (size block = 0; block < blocks; block++) {
            size end = least(width, (block + 1) * BLOCK);
            float sum = 0;
#pragma omp simd reduction(+ : sum)
            for (size i = block * BLOCK; i < end; i++) sum += exponential(row[i] - maximum);
            block_sums[block] = sum;
        }

        double uniform = uniforms[draw];
        double row_total, block_total;
        size start = BLOCK * invert(block_sums, blocks, &uniform, &row_total);
        size count = least(BLOCK, width - start);
        float weights[BLOCK];
#pragma omp simd
        for (size i = 0; i < count; i++) weights[i] = exponential(row[start + i] - maximum);
        tokens[draw] = start + invert(weights, count, &uniform, &block_total);
        logprobs[draw] = row[tokens[draw]] - maximum - __builtin_log(row_total);
    }
}
