/* The CIFAR-10 classifier of the fixtures, on a picture that is made from three bytes. */
#include "../fixtures/cifar/firmware/cifar.c"

void predict(const uint8_t bands[3], uint16_t out[2]) {
    static uint8_t picture[32 * 32 * 3];
    uint16_t probabilities[CLASSES];
    for (int i = 0; i < 32 * 32 * 3; i++) picture[i] = (uint8_t)(bands[i % 3] + i / 24);
    out[0] = probabilities[classify(picture, 0, probabilities)];
    out[1] = probabilities[0];
}
