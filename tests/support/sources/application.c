/* An application as a vendor's tool lays one out: clock set-up, a millisecond tick, an ADC and newlib. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define CLOCK_CONTROL REGISTER(0x40023800)
#define CLOCK_SWITCH REGISTER(0x40023808)
#define UART_STATUS REGISTER(0x40004400)
#define UART_DATA REGISTER(0x40004404)
#define TIMER_COUNT REGISTER(0x40000024)
#define ADC_DATA REGISTER(0x4001204C)
#define SYSTICK ((volatile uint32_t *)0xE000E010)
#define CYCCNT REGISTER(0xE0001004)
#define APART __attribute__((noipa)) /* never inlined, so that a test can call it or stop at it */

volatile uint32_t ticks, stage, laps, flags;

void SysTick_Handler(void) { ticks++; }

APART void Error_Handler(void) {
    __asm__ volatile("cpsid i");
    for (;;) {}
}

static inline void wait_for_pll(uint32_t wanted) {
    uint32_t start = ticks;
    while ((CLOCK_CONTROL >> 25 & 1) != wanted) { /* the poll */
        if (ticks - start > 3) Error_Handler();
    }
}

APART void configure_clock(void) {
    CLOCK_CONTROL |= 1 << 24;
    wait_for_pll(1);
    CLOCK_SWITCH = 3;
    while ((CLOCK_SWITCH & 12) != 12) {}
    CLOCK_CONTROL &= ~(1 << 24);
    wait_for_pll(0);
    while (!(UART_STATUS & 0x80)) {}
    UART_DATA = 'x';
    while (TIMER_COUNT < 100) {}
}

APART void delay(uint32_t milliseconds) {
    for (uint32_t start = ticks; ticks - start < milliseconds;) __asm__ volatile("wfi");
}

/* Returns how many ticks came during n laps. */
APART uint32_t spin(uint32_t n) {
    uint32_t start = ticks;
    while (n--) __asm__ volatile("nop");
    return ticks - start;
}

/* Returns 100 for each tick that came while interrupts were masked, and 1 for each that came just afterwards. */
APART uint32_t spin_masked(uint32_t n) {
    __asm__ volatile("cpsid i");
    uint32_t seen = spin(n), start = ticks;
    __asm__ volatile("cpsie i");
    spin(100);
    return seen * 100 + ticks - start;
}

APART uint32_t timed(uint32_t n) {
    REGISTER(0xE000EDFC) |= 1 << 24;
    REGISTER(0xE0001000) |= 1;
    uint32_t start = CYCCNT;
    spin(n);
    return CYCCNT - start;
}

APART uint32_t systick_over_four_nops(void) {
    SYSTICK[1] = 0xFFFFFF, SYSTICK[2] = 0, SYSTICK[0] = 5;
    uint32_t before, after;
    __asm__ volatile("mov r3, r3\n ldr %0, [%2]\n mov r3, r3\n mov r3, r3\n mov r3, r3\n mov r3, r3\n ldr %1, [%2]"
                     : "=&l"(before), "=l"(after) : "h"(&SYSTICK[2]));
    return before - after;
}

/* These two set a bit through its bit-band alias. */
APART uint32_t set_flag(uint32_t bit) {
    REGISTER(0x22000000 + ((uint32_t)&flags - 0x20000000) * 32 + 4 * bit) = 1;
    return flags;
}

APART uint32_t set_pin(uint32_t bit) {
    REGISTER(0x42000000 + 0x20014 * 32 + 4 * bit) = 1;
    return REGISTER(0x40020014);
}

APART int32_t average(void) { return (ADC_DATA + ADC_DATA + ADC_DATA + ADC_DATA) / 4; }

APART int8_t read_sensor(uint8_t channel, int16_t *out) { return *out = channel, 0; }

APART int32_t sense(uint8_t channel) {
    int16_t value;
    int8_t status = read_sensor(channel, &value);
    return status < 0 ? status : value;
}

APART uint32_t allocate(uint32_t size) { return malloc(size) != 0; }

/* Takes so many bytes of stack. */
APART uint32_t frame(uint32_t size) {
    volatile uint8_t bytes[size];
    return bytes[0] = 1;
}

APART uint32_t allocate_or_frame(uint8_t heap, uint32_t size) { return heap ? allocate(size) : frame(size); }
APART int32_t average_if(uint8_t wanted) { return wanted ? average() : 0; }

extern void initialise_monitor_handles(void);
APART int say(int number) {
    initialise_monitor_handles();
    printf("number %d\x1b\n", number);
    return fopen("secret.txt", "w") != 0;
}

APART void leave(void) { exit(3); }

static inline int32_t load(const int32_t *p) { return *(const volatile int32_t *)p * *p; /* the load */ }
APART int32_t inner(const int32_t *p) { return load(p) + 1; /* in inner */ }
APART int32_t outer(const int32_t *p) { return inner(p) * 3 + stage; /* in outer */ }

APART void vTaskStartScheduler(void) { __asm__ volatile("svc 0"); }
APART void task(void) { stage = 9; }

APART void loop(void) { laps++; }

int main(void) {
    SYSTICK[1] = 999, SYSTICK[2] = 0, SYSTICK[0] = 7;
    configure_clock();
    stage = 1;
    delay(5);
    stage = 2; /* after the delay */
    while (laps < 3) loop();
    vTaskStartScheduler();
    task();
}

extern uint32_t data_start[], data_end[], data_load[], _estack[];
extern char end[];

void *_sbrk(int step) { /* as in libnosys, it checks nothing */
    static char *top = end;
    return (top += step) - step;
}

void _fini(void) {}

void Reset_Handler(void) {
    for (int i = 0; data_start + i < data_end; i++) ((volatile uint32_t *)data_start)[i] = data_load[i];
    ((int (*volatile)(void))main)();
}

__attribute__((section(".vectors"), used)) static void *const vectors[16] = {_estack, Reset_Handler, [15] = SysTick_Handler};
