/* Synthetic routines with the mistakes that people make in fixed-point code, for testing the explanation of failures.
 * A comment "blame NAME" marks each line that is a right answer for the routine NAME. */
#include <stdint.h>

static const int8_t WEIGHTS[3][16] = {
    {91, -77, 120, 64, -101, 88, 115, -93, 70, 127, -85, 99, -110, 81, 105, -66},
    {-12, 30, 7, -25, 18, -3, 22, -9, 14, -28, 5, 11, -17, 26, -6, 20},
    {40, 35, -52, 8, 61, -44, 13, -29, 57, -2, 33, -48, 19, 46, -37, 24},
};
static const int16_t TAPS[12] = {-900, 1500, -2600, 4800, 9900, 14000, 14000, 9900, 4800, -2600, 1500, -900};

static inline int32_t clamp(int32_t x, int32_t low, int32_t high) {
    if (x < low) return low;
    if (x > high) return high;
    return x;
}

/* Sums, products and shifts that wrap. */

void dense_wide(const int32_t *x, int16_t *y) {
    for (int unit = 0; unit < 3; unit++) {
        int32_t sum = 0;
        for (int i = 0; i < 16; i++) {
            sum += x[i] * WEIGHTS[unit][i]; /* blame dense_wide */
        }
        y[unit] = (int16_t)clamp(sum >> 14, -32768, 32767);
    }
}

int32_t mean_power(const int16_t *x) {
    int32_t energy = 0;
    for (int i = 0; i < 32; i++) {
        int32_t sample = x[i];
        energy += sample * sample; /* blame mean_power */
    }
    return energy / 32;
}

int32_t millivolts(const int32_t *reading) {
    int32_t counts = reading[0] - reading[1];
    int32_t scaled = counts * 3300; /* blame millivolts */
    int32_t result = scaled / 4096;
    return result + 12;
}

int32_t ratio_q16(const int32_t *in) {
    int32_t total = in[0] + in[1];
    if (total <= 0) return 0;
    int32_t numerator = in[0] << 16; /* blame ratio_q16 */
    return numerator / total;
}

static inline int32_t round_shift(int32_t value, int bits) {
    int32_t nudged = value + (1 << (bits - 1)); /* blame requantize */
    return nudged >> bits;
}

void requantize(const int32_t *sums, int16_t *y) {
    for (int i = 0; i < 4; i++) {
        int32_t level = round_shift(sums[i], 17);
        y[i] = (int16_t)level;
    }
}

int32_t midpoint(const int32_t *range) {
    int32_t low = range[0] < range[1] ? range[0] : range[1];
    int32_t high = range[0] < range[1] ? range[1] : range[0];
    int32_t both = low + high; /* blame midpoint */
    return both >> 1;
}

int32_t late_widening(const int32_t *x) {
    int64_t sum = 0;
    for (int i = 0; i < 12; i++) {
        sum += x[i] * TAPS[i]; /* blame late_widening */
    }
    return (int32_t)(sum >> 15);
}

int32_t magnitude(const int16_t *v) {
    int32_t re = v[0], im = v[1], up = v[2];
    int32_t square = re * re + im * im + up * up; /* blame magnitude */
    int32_t root = 0;
    for (int32_t bit = 1 << 15; bit; bit >>= 1) {
        if ((int64_t)(root | bit) * (root | bit) <= square) root |= bit;
    }
    return root;
}

__attribute__((noinline)) static int32_t dot(const int32_t *x, const int8_t *w, int n) {
    int32_t sum = 0;
    while (n--) sum += *x++ * *w++; /* blame two_layers */
    return sum;
}

int32_t two_layers(const int32_t *x) {
    int32_t hidden[3];
    for (int unit = 0; unit < 3; unit++) {
        int32_t sum = dot(x, WEIGHTS[unit], 16) >> 12;
        hidden[unit] = sum > 0 ? sum : 0;
    }
    return hidden[0] * 3 - hidden[1] + hidden[2] * 2;
}

int32_t best_class(const int32_t *x) {
    int32_t best = 0, top = INT32_MIN;
    for (int unit = 0; unit < 3; unit++) {
        int32_t score = 0;
        for (int i = 0; i < 16; i++) score += x[i] * WEIGHTS[unit][i]; /* blame best_class */
        if (score > top) {
            top = score;
            best = unit;
        }
    }
    return best;
}

uint32_t microseconds(const uint32_t *ticks) {
    uint32_t sum = 0;
    for (int i = 0; i < 4; i++) sum += ticks[i] >> 2;
    uint32_t fine = sum * 1000u; /* blame microseconds */
    return fine / 48u;
}

int32_t peak_level(const int32_t *x) {
    int32_t sum = 0;
    for (int i = 0; i < 4; i++) {
        int32_t size = x[i] < 0 ? -x[i] : x[i]; /* blame peak_level */
        sum += size >> 4;
    }
    return sum;
}

int32_t soft_score(const int32_t *x) {
    int32_t sum = 0;
    for (int i = 0; i < 16; i++) sum += x[i] * WEIGHTS[0][i]; /* blame soft_score */
    float score = (float)sum * (1.0f / 65536);
    score = score * 0.75f + 3.5f;
    return (int32_t)score;
}

/* Casts and stores that narrow. */

void fir_q15(const int16_t *x, int16_t *y) {
    for (int n = 0; n < 4; n++) {
        int32_t sum = 0;
        for (int k = 0; k < 12; k++) sum += x[n + k] * (TAPS[k] / 2);
        y[n] = (int16_t)(sum >> 14); /* blame fir_q15 */
    }
}

int32_t short_sum(const uint8_t *pixels) {
    int16_t sum = 0;
    for (int i = 0; i < 200; i++) {
        sum += pixels[i]; /* blame short_sum */
    }
    return sum / 8;
}

void late_offset(const int8_t *x, int8_t *y) {
    for (int unit = 0; unit < 3; unit++) {
        int32_t sum = 0;
        for (int i = 0; i < 16; i++) sum += x[i] * WEIGHTS[unit][i];
        int32_t level = clamp(sum >> 9, -128, 127);
        y[unit] = (int8_t)(level + 9); /* blame late_offset */
    }
}

void brighten(const uint8_t *in, uint8_t *out) {
    for (int i = 0; i < 8; i++) {
        uint32_t gained = in[i] * 300u;
        out[i] = gained >> 8; /* blame brighten */
    }
}

int32_t gain_q31(const int32_t *in) {
    int64_t wide = (int64_t)in[0] * in[1];
    wide += 1 << 23;
    int32_t result = (int32_t)(wide >> 24); /* blame gain_q31 */
    return result / 4;
}

int32_t slope_sum(const int16_t *x) {
    int32_t total = 0;
    for (int i = 1; i < 8; i++) {
        int16_t step = x[i] - x[i - 1]; /* blame slope_sum */
        total += step * i;
    }
    return total;
}

__attribute__((noinline)) static int32_t square_of(int16_t deviation) { return deviation * deviation / 64 + deviation * 8; }

int32_t narrow_argument(const int16_t *x) {
    int32_t mean = (x[0] + x[1] + x[2] + x[3]) >> 2;
    int32_t total = 0;
    for (int i = 0; i < 4; i++) {
        total += square_of(x[i] - mean); /* blame narrow_argument */
    }
    return total;
}

void features(const int16_t *bands, int8_t *y) {
    for (int i = 0; i < 6; i++) {
        float level = (float)bands[i] * 0.01f + 4.0f;
        y[i] = (int8_t)(int32_t)(level * 2.5f - 128.0f); /* blame features */
    }
}

int32_t count_loud(const uint8_t *x) {
    uint8_t count = 0;
    for (int i = 0; i < 300; i++) {
        count += x[i] >> 7; /* blame count_loud */
    }
    return count * 10;
}

/* Signs. */

uint32_t above_dark(const uint16_t *x) {
    uint32_t total = 0;
    for (int i = 0; i < 4; i++) {
        uint32_t light = (uint32_t)x[i] - x[4]; /* blame above_dark */
        total += light >> 4;
    }
    return total;
}

void excess_green(const uint8_t *rgb, uint8_t *y) {
    for (int i = 0; i < 3; i++) {
        uint8_t red = rgb[3 * i], green = rgb[3 * i + 1];
        y[i] = green - red; /* blame excess_green */
    }
}

int32_t mean_of(const int16_t *x) {
    int32_t sum = 0;
    for (unsigned i = 0; i < 6; i++) sum += x[i];
    return sum / (sizeof(int16_t) * 3); /* blame mean_of */
}

int32_t plain_char(const int8_t *x) {
    const char *bytes = (const char *)x;
    int32_t sum = 0;
    for (int i = 0; i < 16; i++) {
        sum += bytes[i] * WEIGHTS[1][i]; /* blame plain_char */
    }
    return sum;
}

/* Saturation and floats. */

int32_t early_clamp(const int16_t *x) {
    int32_t sum = 0;
    for (int i = 0; i < 12; i++) sum += x[i] * (TAPS[i] / 4);
    int32_t level = sum >> 12;
    if (level > 32767) level = 32767; /* blame early_clamp */
    if (level < -32768) level = -32768; /* blame early_clamp */
    return level * 2;
}

int32_t to_q16(const float *x) {
    float sum = 0;
    for (int i = 0; i < 3; i++) sum += x[i];
    int32_t fixed = (int32_t)(sum * 65536.0f); /* blame to_q16 */
    return fixed >> 8;
}

uint32_t to_counts(const float *x) {
    float celsius = x[0] * 0.5f + x[1] * 0.5f;
    uint32_t counts = (uint32_t)(celsius * 16.0f); /* blame to_counts */
    return counts + 1000;
}

float scaled_norm(const float *x) {
    float squares = 0;
    for (int i = 0; i < 3; i++) {
        squares += x[i] * x[i]; /* blame scaled_norm */
    }
    return squares * 1e-30f;
}

/* Branches and tables. */

int32_t leaky(const int16_t *x) {
    int32_t total = 0;
    for (int i = 0; i < 6; i++) {
        int32_t value = x[i] * 4;
        if (value < 400) { /* blame leaky */
            value /= 4;
        }
        total += value;
    }
    return total;
}

int32_t segments(const int16_t *x) {
    int32_t level = x[0] + x[1];
    if (level < 0) return 0;
    if (level < 1000) return level * 3;
    if (level < 5000) { /* blame segments */
        return 3000 + (level - 1000) * 2;
    }
    return 10000 + (level - 5000); /* blame segments */
}

int32_t tree(const int16_t *x) {
    if (x[0] > 300) {
        if (x[2] > 2000) { /* blame tree */
            return 7; /* blame tree */
        }
        return x[1] > 50 ? 2 : 3;
    }
    return x[3] > -40 ? 1 : 0;
}

int32_t curve(const uint16_t *x) {
    static const int16_t table[9] = {0, 800, 1600, 2400, 320, 4000, 4800, 5600, 6400};
    int32_t index = (x[0] + x[1]) >> 14;
    int32_t level = table[index]; /* blame curve */
    return level + 5;
}

/* Larger routines, in which the mistake lies among code that wraps or branches on purpose. */

int32_t biquad(const int16_t *x) {
    int32_t x1 = 0, x2 = 0, y1 = 0, y2 = 0;
    for (int n = 0; n < 10; n++) {
        int64_t sum = (int64_t)4096 * x[n] + (int64_t)8192 * x1 + (int64_t)4096 * x2;
        sum += (int64_t)12288 * y1 - (int64_t)4096 * y2;
        int16_t y = (int16_t)(sum >> 14); /* blame biquad */
        x2 = x1;
        x1 = x[n];
        y2 = y1;
        y1 = y;
    }
    return y1;
}

static uint32_t root_of(uint32_t value) {
    uint32_t root = 0, bit = 1u << 30;
    while (bit > value) bit >>= 2;
    for (; bit; bit >>= 2) {
        if (value >= root + bit) {
            value -= root + bit;
            root = (root >> 1) + bit;
        } else {
            root >>= 1;
        }
    }
    return root;
}

uint32_t rms(const int16_t *x) {
    uint32_t squares = 0;
    for (int i = 0; i < 16; i++) {
        int32_t sample = x[i];
        squares += (uint32_t)(sample * sample); /* blame rms */
    }
    return root_of(squares / 16);
}

static inline int32_t high_product(int32_t a, int32_t b) { return (int32_t)(((int64_t)a * b + (1 << 30)) >> 31); }

static inline int32_t halve(int32_t x, int times) {
    int32_t mask = (1 << times) - 1, threshold = (mask >> 1) + (x < 0);
    return (x >> times) + ((x & mask) > threshold);
}

void rescale(const int32_t *sums, int16_t *y) {
    for (int i = 0; i < 3; i++) {
        int32_t raised = sums[i] * (1 << 6); /* blame rescale */
        int32_t level = halve(high_product(raised, 1518500250), 16);
        y[i] = (int16_t)clamp(level, -32768, 32767);
    }
}

void pool(const int8_t *x, int8_t *y) {
    for (int cell = 0; cell < 3; cell++) {
        int8_t sum = 0;
        for (int i = 0; i < 4; i++) sum += x[4 * cell + i]; /* blame pool */
        y[cell] = sum / 4;
    }
}

int32_t interpolate(const int16_t *in) {
    static const int32_t table[5] = {0, 90000, 250000, 520000, 600000};
    int32_t position = in[0] + in[1];
    int32_t index = position >> 13, fraction = position & 8191;
    int32_t rise = table[index + 1] - table[index];
    int32_t part = rise * fraction; /* blame interpolate */
    return table[index] + (part >> 13);
}

int32_t variance(const uint16_t *x) {
    uint32_t sum = 0;
    uint64_t squares = 0;
    for (int i = 0; i < 8; i++) {
        sum += x[i];
        squares += (uint64_t)x[i] * x[i];
    }
    uint64_t bias = sum * sum; /* blame variance */
    return (int32_t)((squares * 8 - bias) >> 6);
}

int32_t ndvi(const uint16_t *bands) {
    uint16_t red = bands[0], infrared = bands[1];
    uint16_t both = red + infrared; /* blame ndvi */
    if (both == 0) return 0;
    return (infrared - red) * 1000 / both;
}

void bytes_of(const uint8_t *in, int16_t *y) {
    for (int i = 0; i < 2; i++) {
        int32_t word = in[2 * i] << 8 | in[2 * i + 1];
        int16_t centred = (int16_t)(word - 32768);
        y[i] = centred * 3 / 2; /* blame bytes_of */
    }
}

int32_t normalise(const int16_t *x) {
    double mean = 0;
    for (int i = 0; i < 4; i++) mean += x[i] / 4.0;
    int16_t scaled = (int16_t)(int32_t)((x[0] - mean) * 2.5); /* blame normalise */
    return scaled + 100;
}

int32_t by_mode(const int16_t *x) {
    int32_t level = x[1];
    switch (x[0] & 7) {
    case 0: return level;
    case 1: return level * 2;
    case 2: return level * 3;
    case 3: return level * 4;
    case 4: return (int16_t)(level * 5); /* blame by_mode */
    case 5: return level * 6;
    case 6: return level * 7;
    default: return level * 8;
    }
}

int64_t long_energy(const int32_t *x) {
    int64_t sum = 0;
    for (int i = 0; i < 4; i++) {
        sum += (int64_t)x[i] * x[3 - i]; /* blame long_energy */
    }
    return sum >> 20;
}

/* No line is to blame in these. */

int32_t percent(const uint16_t *x) {
    int32_t sum = x[0] + x[1] + x[2];
    int32_t share = sum / 1000;
    return share * 370;
}

int32_t truncating(const int16_t *x) {
    int32_t sum = 0;
    for (int i = 0; i < 12; i++) sum += x[i] * TAPS[i] >> 15;
    return sum;
}

int32_t wide_and_sound(const int32_t *x) {
    int64_t sum = 0;
    for (int i = 0; i < 12; i++) sum += (int64_t)x[i] * TAPS[i];
    return (int32_t)(sum >> 17);
}

int32_t wrong_gain(const int16_t *x) {
    int32_t sum = 0;
    for (int i = 0; i < 4; i++) sum += x[i] > 0 ? x[i] : 0;
    return sum * 31 >> 5;
}
