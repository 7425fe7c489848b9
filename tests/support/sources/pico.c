/* What a Pico SDK image does with an RP2040: its layout, resets, clocks, locks, timer, divider and boot ROM. */
#include <stdint.h>

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define SET(address) REGISTER((address) + 0x2000)
#define CLEAR(address) REGISTER((address) + 0x3000)
#define APART __attribute__((noipa)) /* never inlined, so that a test can call it or stop at it */

__attribute__((section(".boot2"), used)) const uint8_t second_stage[256] = {0x00, 0xB5};

/* Asks the boot ROM for a routine or a table. `table` is where the ROM's header points at the list to search. */
static void *look_up(uint32_t table, const char code[2]) {
    volatile uint32_t finder = 0x18;
    return ((void *(*)(uint32_t, uint32_t))(uint32_t) * (uint16_t *)finder)(*(uint16_t *)table, code[0] | code[1] << 8);
}

APART uint64_t from_table(uint8_t is_double, uint8_t offset, uint64_t first, uint64_t second) {
    uint64_t (**table)(uint64_t, uint64_t) = look_up(0x16, is_double ? "SD" : "SF");
    return table[offset / 4](first, second);
}

APART uint32_t bits(const char *code, uint32_t word) { return ((uint32_t (*)(uint32_t))look_up(0x14, code))(word); }

APART void copy(uint8_t *to, const uint8_t *from, uint32_t size) {
    ((void (*volatile)(void *, const void *, uint32_t))look_up(0x14, "MC"))(to, from, size);
}

APART uint64_t divide(uint8_t is_signed, uint32_t dividend, uint32_t divisor) {
    REGISTER(0xD0000060 + 8 * is_signed) = dividend;
    REGISTER(0xD0000064 + 8 * is_signed) = divisor;
    while (!(REGISTER(0xD0000078) & 1)) {}
    uint64_t remainder = REGISTER(0xD0000074);
    return remainder << 32 | REGISTER(0xD0000070);
}

/* Divides, and reads the quotient after the instructions of `wait`. */
#define DIVIDE_AFTER(name, wait)                                                       \
    APART uint32_t name(uint32_t dividend, uint32_t divisor) {                         \
        __asm__ volatile("str %0, [%2, #0x60]\n str %1, [%2, #0x64]\n" wait "\n ldr %0, [%2, #0x70]" \
                         : "+l"(dividend) : "l"(divisor), "l"(0xD0000000));            \
        return dividend;                                                               \
    }
#define NOPS(count) ".rept " #count "\n nop\n .endr\n"
#define BRANCHES(count) ".rept " #count "\n b 1f\n 1:\n .endr\n" /* of 2 cycles each, as the SDK waits */
#define SIO(count, access) ".rept " #count "\n" access "\n .endr\n" /* of 1 cycle each on a chip */
DIVIDE_AFTER(after_7_loads, SIO(7, "ldr %0, [%2, #0]"))
DIVIDE_AFTER(after_8_loads, SIO(8, "ldr %0, [%2, #0]"))
DIVIDE_AFTER(after_7_polls, SIO(7, "ldr %0, [%2, #0x78]"))
DIVIDE_AFTER(after_7_stores, SIO(7, "str %0, [%2, #0x14]"))
DIVIDE_AFTER(after_7_nops, NOPS(7))
DIVIDE_AFTER(after_8_nops, NOPS(8))
DIVIDE_AFTER(after_3_branches, BRANCHES(3))
DIVIDE_AFTER(after_4_branches, BRANCHES(4))
DIVIDE_AFTER(after_restoring, "str %1, [%2, #0x70]")

static uint8_t received[4];
APART uint8_t copy_from_dma(uint8_t starts_dma) {
    uint8_t copied[4];
    if (starts_dma) REGISTER(0x50000004) = (uint32_t)received;
    copy(copied, received, 4);
    return copied[0];
}

APART uint32_t busy_wait(uint32_t microseconds) {
    uint32_t start = REGISTER(0x40054028), laps = 0;
    while (REGISTER(0x40054028) - start < microseconds) laps++;
    return laps;
}

/* Reads spin lock 1 twice, and returns both values as decimal digits. */
APART uint32_t claim_twice(void) {
    uint32_t first = REGISTER(0xD0000104), second = REGISTER(0xD0000104);
    REGISTER(0xD0000104) = 0;
    return first * 10 + second;
}

static volatile uint32_t has_rung;
static void alarm(void) { CLEAR(0x40054034) = 2, has_rung = 1; }

APART uint32_t sleep(uint32_t microseconds) {
    uint32_t start = REGISTER(0x40054028);
    has_rung = 0;
    SET(0x40054038) = REGISTER(0xE000E100) = 2;
    REGISTER(0x40054014) = start + microseconds;
    while (!has_rung) __asm__ volatile("wfe");
    return REGISTER(0x40054028) - start;
}

APART void start_second_core(void) { REGISTER(0xD0000054) = 1; }
APART int main(void) { for (;;) {} }

void reset(void) {
    CLEAR(0x4000C000) = 0x3C7FFE;
    while (~REGISTER(0x4000C008) & 0x3C7FFE) {}
    while (!(REGISTER(0x40024004) >> 31)) {}
    REGISTER(0x40028000) = 1, REGISTER(0x40028008) = 100, REGISTER(0x4002800C) = 6 << 16 | 2 << 12; /* 100 MHz */
    while (!(REGISTER(0x40028000) >> 31)) {}
    SET(0x4000803C) = 1;
    while (REGISTER(0x40008044) != 2) {}
    main();
}

__attribute__((section(".start"), used)) static void *const vectors[18] = {(void *)0x20042000, reset, [17] = alarm};
