/* The time-delay network of the fixtures, which keeps its past samples. */
#include "../fixtures/time_delay/firmware/sigmoid.c"

void predict(const uint8_t bands[3], int32_t *out) {
    uint16_t sample[SENSORS];
    for (int i = 0; i < SENSORS; i++) sample[i] = (uint16_t)(16 * bands[i % 3]);
    *out = step(sample);
}
