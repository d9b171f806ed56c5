// Attention in a decoding step: each row has one new token, and lists the slots of the cache that it attends to.
// `generation/paged/cpu_step.py` calls `rotate_and_store`, and then `attend`.

#include "tile.h"

// Prepares attention for one new token in each row of `qkv`, which is [rows, heads + 2 * kv_heads, dim]. It normalises
// and rotates the queries and keys in place, and writes each row's key and value to its slot of the cache.
// `keys` and `values` are [slots, kv_heads, dim], and `cos` and `sin` are [rows, dim]. The norms' weights may be null.
void rotate_and_store(
    float *qkv, float *keys, float *values, const size *new_slots, const float *cos, const float *sin,
    const float *query_norm, const float *key_norm, size rows, size heads, size kv_heads, size dim, float eps
) {
#pragma omp parallel for
    for (size row = 0; row < rows; row++) {
        float *states = qkv + row * (heads + 2 * kv_heads) * dim;
        for (size head = 0; head < heads + kv_heads; head++) {
            float *values_of_head = states + head * dim;
            const float *norm = head < heads ? query_norm : key_norm;
            if (norm) normalise_row(values_of_head, values_of_head, norm, dim, eps);
            rotate_head(values_of_head, values_of_head, cos + row * dim, sin + row * dim, dim, 1);
        }
        size width = kv_heads * dim;
        __builtin_memcpy(keys + new_slots[row] * width, states + heads * dim, width * sizeof(float));
        __builtin_memcpy(values + new_slots[row] * width, states + heads * dim + width, width * sizeof(float));
    }
}

#define KEY_BLOCK 96  // attention takes this many keys at a time; a multiple of TILE_COLUMNS and of LANES
#define KEYS_AHEAD 12  // how far ahead of their use keys are fetched, since the slots follow no order

// The cache of one key head, as one row sees it.
typedef struct {
    const float *keys;
    const float *values;
    const size *slots;
    size length;  // the number of slots
    size stride;  // the floats from one slot to the next
    size dim;
} context;

// The dot products of up to TILE_ROWS queries with `count` keys, from the key `start` on.
static void score_block(
    size query_count, float scores[][KEY_BLOCK], const float *queries, const context *seen, size start, size count
) {
    for (size first_key = 0; first_key < count; first_key += TILE_COLUMNS) {
        const float *columns[TILE_COLUMNS];
        UNROLL for (int column = 0; column < TILE_COLUMNS; column++) {
            size index = start + first_key + column;
            size offset = seen->slots[least(index, seen->length - 1)] * seen->stride;
            size later_offset = seen->slots[least(index + KEYS_AHEAD, seen->length - 1)] * seen->stride;
            columns[column] = seen->keys + offset;
            for (size i = 0; i < seen->dim; i += FLOATS_PER_CACHE_LINE) {
                prefetch(seen->keys + later_offset + i);
                prefetch(seen->values + offset + i);
            }
        }
        tile result;
        fill_tile(query_count, &result, queries, columns, seen->dim, 0, 0);
        for (size query = 0; query < query_count; query++) {
            __builtin_memcpy(&scores[query][first_key], result.dots[query], sizeof(result.dots[0]));
        }
    }
}

#define VALUE_VECTORS (REGISTERS / 8)  // with TILE_ROWS queries, the sums of this many vectors fit in the registers

// Adds to each query's output its weighted sum of `count` values, from the value `start` on. `query_count` must be a
// constant. Only whole multiples of VALUE_VECTORS vectors are computed.
INLINE void add_values_of(
    int query_count, float *outputs, float weights[][KEY_BLOCK], const context *seen, size start, size count
) {
    for (size i = 0; i + VALUE_VECTORS * LANES <= seen->dim; i += VALUE_VECTORS * LANES) {
        vector sums[TILE_ROWS * VALUE_VECTORS];
        UNROLL for (int n = 0; n < query_count * VALUE_VECTORS; n++) sums[n] = (vector){0};
        for (size key = 0; key < count; key++) {
            const float *value = seen->values + seen->slots[start + key] * seen->stride + i;
            UNROLL for (int part = 0; part < VALUE_VECTORS; part++) {
                vector values = load(value + part * LANES);
                UNROLL for (int query = 0; query < query_count; query++) {
                    sums[query * VALUE_VECTORS + part] += weights[query][key] * values;
                }
            }
        }
        UNROLL for (int n = 0; n < query_count * VALUE_VECTORS; n++) {
            *(vector *)(outputs + n / VALUE_VECTORS * seen->dim + i + n % VALUE_VECTORS * LANES) += sums[n];
        }
    }
}

// `add_values_of` for up to TILE_ROWS queries, and for all of a head.
static void add_values(
    size query_count, float *outputs, float weights[][KEY_BLOCK], const context *seen, size start, size count
) {
    if (query_count == 1) add_values_of(1, outputs, weights, seen, start, count);
    else if (query_count == 2) add_values_of(2, outputs, weights, seen, start, count);
    else if (query_count == 3) add_values_of(3, outputs, weights, seen, start, count);
    else add_values_of(TILE_ROWS, outputs, weights, seen, start, count);

    for (size i = seen->dim - seen->dim % (VALUE_VECTORS * LANES); i < seen->dim; i++) {
        for (size key = 0; key < count; key++) {
            float value = seen->values[seen->slots[start + key] * seen->stride + i];
            for (size query = 0; query < query_count; query++) {
                outputs[query * seen->dim + i] += weights[query][key] * value;
            }
        }
    }
}

// Attention of up to TILE_ROWS queries that share one key head, by an online softmax over blocks of keys.
static void attend_queries(size query_count, float *outputs, const float *queries, const context *seen, float scale) {
    float scores[TILE_ROWS][KEY_BLOCK];
    float maxima[TILE_ROWS];  // of each query's scores so far
    float sums[TILE_ROWS];  // of e^(scale * (score - maximum))
    for (size query = 0; query < query_count; query++) {
        maxima[query] = -__builtin_inff();
        sums[query] = 0;
    }
    __builtin_memset(outputs, 0, query_count * seen->dim * sizeof(float));

    for (size start = 0; start < seen->length; start += KEY_BLOCK) {
        size count = least(KEY_BLOCK, seen->length - start);
        score_block(query_count, scores, queries, seen, start, count);
        for (size query = 0; query < query_count; query++) {
            float *weights = scores[query];
            for (size key = count; key < KEY_BLOCK; key++) weights[key] = -__builtin_inff();
            float maximum = maximum_of(weights, KEY_BLOCK);
            if (maxima[query] > maximum) maximum = maxima[query];
            float sum = 0;
#pragma omp simd reduction(+ : sum)
            for (size key = 0; key < KEY_BLOCK; key++) {
                weights[key] = exponential((weights[key] - maximum) * scale);
                sum += weights[key];
            }
            float kept = exponential((maxima[query] - maximum) * scale);
            maxima[query] = maximum;
            sums[query] = kept * sums[query] + sum;
#pragma omp simd
            for (size i = 0; i < seen->dim; i++) outputs[query * seen->dim + i] *= kept;
        }
        add_values(query_count, outputs, scores, seen, start, count);
    }
    for (size query = 0; query < query_count; query++) {
#pragma omp simd
        for (size i = 0; i < seen->dim; i++) outputs[query * seen->dim + i] /= sums[query];
    }
}

// Row r's queries attend to the slots from `key_slots[key_offsets[r]]` up to `key_slots[key_offsets[r + 1]]`.
// `output` is [rows, heads, dim]. The other arguments are as for `rotate_and_store`.
void attend(
    float *output, const float *qkv, const float *keys, const float *values, const size *key_slots,
    const size *key_offsets, size rows, size heads, size kv_heads, size dim, float scale
) {
    size group = heads / kv_heads;
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (size row = 0; row < rows; row++) {
        for (size kv_head = 0; kv_head < kv_heads; kv_head++) {
            context seen = {
                .keys = keys + kv_head * dim,
                .values = values + kv_head * dim,
                .slots = key_slots + key_offsets[row],
                .length = key_offsets[row + 1] - key_offsets[row],
                .stride = kv_heads * dim,
                .dim = dim,
            };
            size end = (kv_head + 1) * group;
            for (size head = kv_head * group; head < end; head += TILE_ROWS) {
                const float *queries = qkv + (row * (heads + 2 * kv_heads) + head) * dim;
                float *outputs = output + (row * heads + head) * dim;
                attend_queries(least(TILE_ROWS, end - head), outputs, queries, &seen, scale);
            }
        }
    }
}
