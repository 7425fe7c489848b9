/* A 64-32-4 int8 network, whose time goes into tight loops of loads and multiplies. Its weights mean nothing. */
#include <stdint.h>

const int8_t weights[64 * 32] = {1, -2, 3, 77, 5, -99, 4, 3, 2, 1, 100, 23, -4, [200] = 5, 6, 7, -8};

__attribute__((noinline)) static void dense(const int8_t *in, int inputs, int8_t *out, int outputs) {
    for (int j = 0; j < outputs; j++) {
        int32_t sum = 0;
        for (int i = 0; i < inputs; i++) sum += in[i] * weights[j * inputs + i];
        sum >>= 7;
        out[j] = (int8_t)(sum < 0 ? 0 : sum > 127 ? 127 : sum);
    }
}

void predict(const uint8_t bands[3], int8_t out[4]) {
    int8_t in[64], hidden[32];
    for (int i = 0; i < 64; i++) in[i] = (int8_t)(bands[0] * i + bands[1]);
    dense(in, 64, hidden, 32);
    dense(hidden, 32, out, 4);
}
