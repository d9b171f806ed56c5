// Causal attention over the segments of a packed microbatch, forward and backward, by FlashAttention's method.
// `attention.py` calls it. The head size must be a multiple of 64.
//
// A *task* is one key head of one segment. Its queries, of all the heads that share the key head, are taken BLOCK at a
// time. Scores are [keys, queries], so that the softmax runs down the lanes of vectors and never across them.

#include "common.h"

#define BLOCK 64
#define STRIP_ROWS 4
#define STRIP_VECTORS (REGISTERS / 8)

// A matrix whose element (row, column) is at `values[row * row_stride + column * column_stride]`.
typedef struct {
    const float *values;
    size row_stride;
    size column_stride;
} strided;

// Adds `left @ right` to `total`, which is [rows, columns]. `columns` is a multiple of BLOCK.
static void add_product(
    float *total, size total_stride, strided left, const float *right, size right_stride,
    size rows, size columns, size depth
) {
    for (size column = 0; column < columns; column += STRIP_VECTORS * LANES) {
        for (size first_row = 0; first_row < rows; first_row += STRIP_ROWS) {
            vector sums[STRIP_ROWS][STRIP_VECTORS];
            const float *left_rows[STRIP_ROWS];
            UNROLL for (int row = 0; row < STRIP_ROWS; row++) {
                left_rows[row] = left.values + least(first_row + row, rows - 1) * left.row_stride;
                UNROLL for (int part = 0; part < STRIP_VECTORS; part++) sums[row][part] = (vector){0};
            }
            for (size i = 0; i < depth; i++) {
                UNROLL for (int part = 0; part < STRIP_VECTORS; part++) {
                    vector right_values = load(right + i * right_stride + column + part * LANES);
                    UNROLL for (int row = 0; row < STRIP_ROWS; row++) {
                        sums[row][part] += left_rows[row][i * left.column_stride] * right_values;
                    }
                }
            }
            UNROLL for (int row = 0; row < STRIP_ROWS; row++) {
                if (first_row + row >= rows) break;
                vector *target = (vector *)(total + (first_row + row) * total_stride + column);
                UNROLL for (int part = 0; part < STRIP_VECTORS; part++) target[part] += sums[row][part];
            }
        }
    }
}

// The sizes of a call. Queries are [rows, heads, dim], and keys and values are [keys, kv_heads, dim].
typedef struct {
    const size *query_offsets;  // [segments + 1]
    const size *key_offsets;
    size heads;
    size kv_heads;
    size dim;
    size window;  // the most keys that a query sees
} layout;

// Up to BLOCK queries of one task.
typedef struct {
    size count;
    size indices[BLOCK];  // row * heads + head
    int32_t positions[BLOCK];  // of the last key that each query sees, counted from the segment's first key
    size first_key;  // the block sees the keys from here up to `end_key`
    size end_key;
} query_block;

INLINE size queries_of_task(const layout *sizes, size segment) {
    return (sizes->query_offsets[segment + 1] - sizes->query_offsets[segment]) * (sizes->heads / sizes->kv_heads);
}

// The block that begins with the task's query number `start`. Unused places repeat the last query.
static query_block block_at(const layout *sizes, size segment, size kv_head, size start) {
    size group = sizes->heads / sizes->kv_heads;
    size first_row = sizes->query_offsets[segment];
    size rows = sizes->query_offsets[segment + 1] - first_row;
    size keys = sizes->key_offsets[segment + 1] - sizes->key_offsets[segment];
    query_block block = {.count = least(BLOCK, rows * group - start)};
    for (size place = 0; place < BLOCK; place++) {
        size query = start + least(place, block.count - 1);
        block.indices[place] = (first_row + query / group) * sizes->heads + kv_head * group + query % group;
        block.positions[place] = keys - rows + query / group;
    }
    block.end_key = block.positions[BLOCK - 1] + 1;
    block.first_key = block.positions[0] + 1 - least(block.positions[0] + 1, sizes->window);
    return block;
}

INLINE int sees(int32_t position, int32_t key, int32_t window) { return (key <= position) & (position - key < window); }

// Copies the block's rows of `source` to `rows`, which is [BLOCK, dim], and to `columns`, which is its transpose.
static void gather(float *rows, float *columns, const float *source, const query_block *block, size dim) {
    for (size place = 0; place < BLOCK; place++) {
        __builtin_memcpy(rows + place * dim, source + block->indices[place] * dim, dim * sizeof(float));
    }
    for (size i = 0; i < dim; i++) {
        UNROLL for (size place = 0; place < BLOCK; place++) columns[i * BLOCK + place] = rows[place * dim + i];
    }
}

// Sets `dots` to the dot products of `count` keys or values with the `columns` of a block.
static void dots_with_block(
    float dots[BLOCK][BLOCK], const float *states, size count, const float *columns, const layout *sizes
) {
    __builtin_memset(dots, 0, count * sizeof(dots[0]));
    strided left = {states, sizes->kv_heads * sizes->dim, 1};
    add_product(dots[0], BLOCK, left, columns, BLOCK, count, BLOCK, sizes->dim);
}

static void forward_block(
    float *output, float *logsumexps, const float *query, const float *keys, const float *values,
    const query_block *block, const layout *sizes, float scale
) {
    size dim = sizes->dim;
    size stride = sizes->kv_heads * dim;
    float queries[BLOCK * dim], query_columns[dim * BLOCK], outputs[BLOCK * dim];
    gather(queries, query_columns, query, block, dim);
    __builtin_memset(outputs, 0, sizeof(outputs));
    float maxima[BLOCK];  // of each query's scores so far
    float sums[BLOCK];  // of e^(score - maximum)
    for (size place = 0; place < BLOCK; place++) {
        maxima[place] = -__FLT_MAX__;
        sums[place] = 0;
    }

    for (size start = block->first_key; start < block->end_key; start += BLOCK) {
        size count = least(BLOCK, block->end_key - start);
        float weights[BLOCK][BLOCK], earlier_maxima[BLOCK], kept[BLOCK];
        dots_with_block(weights, keys + start * stride, count, query_columns, sizes);
        __builtin_memcpy(earlier_maxima, maxima, sizeof(maxima));
        for (size key = 0; key < count; key++) {
#pragma omp simd
            for (size place = 0; place < BLOCK; place++) {
                float score = weights[key][place] * scale;
                score = sees(block->positions[place], start + key, sizes->window) ? score : -__builtin_inff();
                weights[key][place] = score;
                maxima[place] = score > maxima[place] ? score : maxima[place];
            }
        }
#pragma omp simd
        for (size place = 0; place < BLOCK; place++) {
            kept[place] = exponential(earlier_maxima[place] - maxima[place]);
            sums[place] *= kept[place];
        }
        for (size key = 0; key < count; key++) {
#pragma omp simd
            for (size place = 0; place < BLOCK; place++) {
                weights[key][place] = exponential(weights[key][place] - maxima[place]);
                sums[place] += weights[key][place];
            }
        }
        for (size place = 0; place < block->count; place++) {
#pragma omp simd
            for (size i = 0; i < dim; i++) outputs[place * dim + i] *= kept[place];
        }
        strided by_query = {weights[0], 1, BLOCK};
        add_product(outputs, dim, by_query, values + start * stride, stride, block->count, dim, count);
    }

    for (size place = 0; place < block->count; place++) {
        float *target = output + block->indices[place] * dim;
#pragma omp simd
        for (size i = 0; i < dim; i++) target[i] = outputs[place * dim + i] / sums[place];
        logsumexps[block->indices[place]] = maxima[place] + __builtin_logf(sums[place]);
    }
}

// `logsumexps` is [rows, heads], for the backward.
void packed_attention(
    float *output, float *logsumexps, const float *query, const float *key, const float *value,
    const size *query_offsets, const size *key_offsets, size segments, size heads, size kv_heads, size dim, size window,
    float scale
) {
    layout sizes = {query_offsets, key_offsets, heads, kv_heads, dim, window};
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (size segment = 0; segment < segments; segment++) {
        for (size kv_head = 0; kv_head < kv_heads; kv_head++) {
            size first = (key_offsets[segment] * kv_heads + kv_head) * dim;
            for (size start = 0; start < queries_of_task(&sizes, segment); start += BLOCK) {
                query_block block = block_at(&sizes, segment, kv_head, start);
                forward_block(output, logsumexps, query, key + first, value + first, &block, &sizes, scale);
            }
        }
    }
}

// What the backward reads for each query, beside the query itself.
typedef struct {
    const float *output;
    const float *output_gradient;
    const float *logsumexps;
} forward_results;

static void backward_block(
    float *query_gradient, float *key_gradients, float *value_gradients, const float *query, const float *keys,
    const float *values, const forward_results *forward, const query_block *block, const layout *sizes, float scale
) {
    size dim = sizes->dim;
    size stride = sizes->kv_heads * dim;
    float queries[BLOCK * dim], query_columns[dim * BLOCK], query_gradients[BLOCK * dim];
    float gradients[BLOCK * dim], gradient_columns[dim * BLOCK];  // of the outputs
    gather(queries, query_columns, query, block, dim);
    gather(gradients, gradient_columns, forward->output_gradient, block, dim);
    __builtin_memset(query_gradients, 0, sizeof(query_gradients));
    float logsumexps[BLOCK];
    float means[BLOCK];  // of the gradients of a query's weights, under those weights
    for (size place = 0; place < BLOCK; place++) {
        const float *output = forward->output + block->indices[place] * dim;
        vector products = {0};
        for (size i = 0; i < dim; i += LANES) products += load(output + i) * load(gradients + place * dim + i);
        means[place] = 0;
        for (int lane = 0; lane < LANES; lane++) means[place] += products[lane];
        logsumexps[place] = forward->logsumexps[block->indices[place]];
    }

    for (size start = block->first_key; start < block->end_key; start += BLOCK) {
        size count = least(BLOCK, block->end_key - start);
        float weights[BLOCK][BLOCK], score_gradients[BLOCK][BLOCK];
        dots_with_block(weights, keys + start * stride, count, query_columns, sizes);
        dots_with_block(score_gradients, values + start * stride, count, gradient_columns, sizes);
        for (size key = 0; key < count; key++) {
#pragma omp simd
            for (size place = 0; place < BLOCK; place++) {
                float weight = exponential(weights[key][place] * scale - logsumexps[place]);
                weight = sees(block->positions[place], start + key, sizes->window) ? weight : 0;
                weights[key][place] = weight;
                score_gradients[key][place] = weight * (score_gradients[key][place] - means[place]) * scale;
            }
        }
        strided weights_by_key = {weights[0], BLOCK, 1};
        strided by_key = {score_gradients[0], BLOCK, 1};
        strided by_query = {score_gradients[0], 1, BLOCK};
        add_product(value_gradients + start * stride, stride, weights_by_key, gradients, dim, count, dim, block->count);
        add_product(key_gradients + start * stride, stride, by_key, queries, dim, count, dim, block->count);
        add_product(query_gradients, dim, by_query, keys + start * stride, stride, block->count, dim, count);
    }

    for (size place = 0; place < block->count; place++) {
        float *target = query_gradient + block->indices[place] * dim;
        __builtin_memcpy(target, query_gradients + place * dim, dim * sizeof(float));
    }
}

// Writes the queries' gradient, and adds to those of the keys and the values.
void packed_attention_backward(
    float *query_gradient, float *key_gradient, float *value_gradient, const float *output_gradient,
    const float *output, const float *logsumexps, const float *query, const float *key, const float *value,
    const size *query_offsets, const size *key_offsets, size segments, size heads, size kv_heads, size dim, size window,
    float scale
) {
    layout sizes = {query_offsets, key_offsets, heads, kv_heads, dim, window};
    forward_results forward = {output, output_gradient, logsumexps};
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (size segment = 0; segment < segments; segment++) {
        for (size kv_head = 0; kv_head < kv_heads; kv_head++) {
            size first = (key_offsets[segment] * kv_heads + kv_head) * dim;
            for (size start = 0; start < queries_of_task(&sizes, segment); start += BLOCK) {
                query_block block = block_at(&sizes, segment, kv_head, start);
                backward_block(
                    query_gradient, key_gradient + first, value_gradient + first, query, key + first, value + first,
                    &forward, &block, &sizes, scale
                );
            }
        }
    }
}
