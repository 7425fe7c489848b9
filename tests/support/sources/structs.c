#include <stdint.h>

typedef enum { SUM, FIRST } mode;
typedef struct { int32_t min, max; } range;
typedef struct { void *buffer; int32_t size; } context;
typedef struct { mode mode; range clamp; const int16_t *weights; int8_t bias[2]; } layer;
typedef struct { int16_t x, y; uint8_t on : 1; } sample;
typedef union { int8_t *int8; float *real; } data;
typedef struct { data data; int count; } tensor;
typedef struct { int16_t *cursor; int32_t total; } reader;

static int8_t arena[8];
static tensor first = {{arena}, 4};
tensor *input;
layer settings = {FIRST, {-5, 5}, 0, {1, 2}};
sample latest[2];
int16_t table[3] = {7, 8, 9};
int32_t score;
const int32_t limit = 99;

void setup(void) { input = &first; }
void keep(const void **p) { p[0] = &settings, p[1] = latest, p[2] = table, p[3] = &limit; }

void step(void) {
    if (input->data.int8[0]) score = input->data.int8[0] * input->data.int8[3];
}

int32_t dense(const context *scratch, const layer *layer, const int16_t *in, int16_t *out) {
    volatile int32_t *sums = scratch->buffer;
    for (int i = 0; i < 2; i++) {
        sums[i] += in[i] * layer->weights[i] + layer->bias[i];
        out[i] = sums[i] < layer->clamp.min ? layer->clamp.min : sums[i] > layer->clamp.max ? layer->clamp.max : sums[i];
    }
    return layer->mode;
}

range spread(sample s) { return (range){s.x - s.y, s.x + s.y + s.on}; }
void mirror(const sample *in, sample *out) { *out = (sample){in->y, in->x, !in->on}; }
int32_t through(context c) { return ((int8_t *)c.buffer)[c.size - 1]; }
int32_t next(reader *state, int16_t by) { return state->total += *state->cursor++ * by; }
int32_t second(const range *ranges, const int16_t *const *rows) { return ranges[1].max + rows[1][0]; }
int32_t twice(int32_t x) { return 2 * x; }
int32_t apply(int32_t (*function)(int32_t), int32_t x) { return function(x); }
