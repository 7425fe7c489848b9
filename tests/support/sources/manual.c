/* What the examples in docs/ call. */
#include <stdint.h>

#define APART __attribute__((noinline))
#define REGISTER(address) (*(volatile uint32_t *)(address))

struct { int32_t gain[3]; } config;
static int8_t arena[256];
struct tensor { union { int8_t *int8; } data; } tensor = {{arena}}, *input = &tensor, *output = &tensor;
struct { int16_t raw[3]; } sensors;
struct { float score; } result;
typedef struct { void *buf; int32_t size; } context;
typedef struct { int32_t input_offset; struct { int32_t min, max; } activation; } parameters;

int64_t mac(int32_t a, int64_t b) { return a * b; }
int32_t relu(int32_t x) { return x < 0 ? 0 : x; }
void predict(const uint8_t x[3], int16_t y[2]) { y[0] = 16 * x[0], y[1] = 16 * x[1] + 8; }
int16_t first(const int16_t *x) { return *x; }
void step(void) { result.score = sensors.raw[0] * config.gain[2] + *input->data.int8 + *output->data.int8; }
void send(uint8_t frame[8]) { frame[7] = 1; }
int receive(const uint8_t frame[8]) { return frame[7]; }
uint32_t measure(void) { return REGISTER(0x4001204C); }
APART int read_sensor(int channel, int16_t *out) { return *out = REGISTER(0x4001204C + channel); }

void dense(const context *ctx, const parameters *params, const int8_t *input, int8_t *output) {
    int32_t sum = *(int32_t *)ctx->buf = input[0] + params->input_offset;
    *output = sum > params->activation.max ? params->activation.max : sum;
}

#ifdef CONSOLE
#include "mcu_agent.h"
int main(void) {
    while (mcu_port_read() != '\n') {}
    for (const char *text = "v3\n"; *text; text++) mcu_port_write(*text);
    return 0;
}
#elif defined(APPLICATION)
APART void MX_USB_Init(void) { while (!REGISTER(0x50000010)) {} }
APART int HAL_UART_Transmit(void) { return REGISTER(0x40008028); }
APART void loop(void) { sensors.raw[0]++; }

int main(void) {
    REGISTER(0x40021000) = 1 << 24;
    while (!(REGISTER(0x40021000) >> 25) || !REGISTER(0x4000801C)) {}
    MX_USB_Init();
    for (sensors.raw[1] = HAL_UART_Transmit() + 1;;) loop();
}
#endif
