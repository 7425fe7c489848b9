/* Handlers that write down what they see, and act on a script. It runs in the emulator and on QEMU's mps2-an386. */
#include <stdint.h>

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define BYTE(address) (*(volatile uint8_t *)(address))
#define APART __attribute__((noipa)) /* never inlined, so that a test can call it or stop at it */
#define SETTLE() __asm__ volatile("dsb\n isb" ::: "memory")
#define SPECIAL(name) ({ uint32_t value; __asm__ volatile("mrs %0, " #name : "=r"(value)); value; })
#define SET(name, value) __asm__ volatile("msr " #name ", %0\n isb" ::"r"(value) : "memory")

enum { IRQS = 6, STEPS = 40 };
static uint32_t seed, steps_left, digest, process_stack[256];
volatile uint32_t handled;
static volatile float sum;

/* `draw` is the script: a seeded random number. `note` adds what was seen to the digest. */
static uint32_t draw(uint32_t below) { return ((seed = seed * 1664525 + 1013904223) >> 16) % below; }
static void note(uint32_t word) { digest = (digest ^ word) * 16777619 + 1; }

/* One thing that changes which exception comes next. */
APART static void act(void) {
    if (!steps_left) return;
    steps_left--;
    switch (draw(12)) {
    case 0: case 1: case 2: REGISTER(0xE000E200) = draw(1 << IRQS); break;
    case 3: REGISTER(0xE000EF00) = draw(IRQS); break;
    case 4: REGISTER(0xE000ED04) = (uint32_t[]){1u << 28, 1u << 26, 1u << 27, 1u << 31}[draw(4)]; break;
    case 5: REGISTER(draw(3) ? 0xE000E100 : 0xE000E180) = draw(1 << IRQS); break;
    case 6: REGISTER(0xE000E280) = 1 << draw(IRQS); break;
    case 7: SET(basepri, draw(2) * draw(8) << 5); break;
    case 8: SET(primask, draw(3) == 0); break;
    case 9: if (SPECIAL(ipsr) > 2) SET(faultmask, 1); break;
    case 10: if (!(SPECIAL(ipsr) | SPECIAL(primask) | SPECIAL(basepri))) __asm__ volatile("svc 1" ::: "memory"); break;
    default: sum += 1.5f;
    }
    SETTLE();
    note(REGISTER(0xE000ED04) & 0x140001FF), note(REGISTER(0xE000E200)), note(REGISTER(0xE000E300));
    note(REGISTER(0xE000EF34) & 1), note(SPECIAL(control));
}

__attribute__((used)) void handle(uint32_t code, uint32_t *main_frame) {
    uint32_t *frame = code & 4 ? (uint32_t *)SPECIAL(psp) : main_frame;
    handled++;
    note(SPECIAL(ipsr)), note(code), note((uint32_t)frame), note(frame[7] & 0x010003FF);
    for (uint32_t n = draw(3); n--;) act();
    note(~SPECIAL(ipsr));
}

__attribute__((naked)) static void handler(void) { __asm__("mov r0, lr\n mov r1, sp\n b handle"); }

APART static void play(void) {
    while (steps_left) act();
    SET(primask, 0);
    SET(basepri, 0);
}

/* Runs a function at a fixed place on the process stack or the main one, aligned to 8 bytes or not. */
__attribute__((naked)) static void on_stack(void (*function)(void), uint32_t *top, uint32_t control, uint32_t *main_top) {
    __asm__("push {r4, lr}\n mov r4, sp\n msr psp, r1\n mov sp, r3\n msr control, r2\n isb\n blx r0\n"
            "movs r0, #0\n msr control, r0\n isb\n mov sp, r4\n pop {r4, pc}");
}

extern uint32_t stack_top[];

/* Plays the script with this number, under random priorities, and returns the digest of all that was seen. */
APART uint32_t schedule(uint32_t number) {
    seed = number * 2654435761u, steps_left = STEPS, digest = 0, sum = 0;
    REGISTER(0xE000ED0C) = 0x05FA0000 | draw(8) << 8;
    REGISTER(0xE000EF34) = draw(4) ? 0xC0000000 : 0x80000000;
    for (int irq = 0; irq < IRQS; irq++) BYTE(0xE000E400 + irq) = draw(8) << 5;
    BYTE(0xE000ED1F) = draw(8) << 5, BYTE(0xE000ED22) = draw(8) << 5, BYTE(0xE000ED23) = draw(8) << 5;
    REGISTER(0xE000E100) = draw(1 << IRQS);
    on_stack(play, process_stack + 256 - draw(2), 2 * draw(2), stack_top - 64);
    REGISTER(0xE000E180) = REGISTER(0xE000E280) = ~0u;
    return digest + (uint32_t)sum;
}

/* The rest is for the emulator alone. Its handler is called through `action`. */
static void (*volatile action)(void);
static void dispatch(void) { action(); }
static void raise(void (*what)(void)) {
    action = what;
    REGISTER(0xE000E100) = REGISTER(0xE000E200) = 1 << IRQS;
    SETTLE();
}

static void nothing(void) {}
static void work(void) { for (int i = 0; i < 1000; i++) handled++; }
static void use_floats(void) { __asm__ volatile("vmov.f32 s0, #7.0" ::: "s0"); }

APART uint32_t defer(uint8_t kind) { return raise(kind ? work : nothing), handled; }

APART float keeps_floats(uint8_t clobbers) {
    register float kept __asm__("s0") = 2.5f;
    action = (void (*[])(void)){nothing, use_floats}[clobbers];
    REGISTER(0xE000E100) = 1 << IRQS;
    __asm__ volatile("str %1, [%2]\n dsb\n isb" : "+t"(kept) : "r"(1 << IRQS), "r"(0xE000E200) : "memory");
    return kept;
}

static void again(void) { action = nothing, REGISTER(0xE000E200) = 1 << IRQS; }
APART void chain(void) { raise(again); }
APART void once(void) { raise(nothing); }
APART void sleep_on_exit(void) { REGISTER(0xE000ED10) = 2, raise(nothing); }
__attribute__((naked)) static void return_non_secure(void) { __asm__("bic lr, #0x41\n bx lr"); }
APART uint32_t non_secure(void) { return raise(return_non_secure), 1; }

APART void masked_svc(void) { __asm__ volatile("cpsid i\n svc 2"); }
__attribute__((naked)) static void return_wrongly(void) { __asm__("ldr r0, =0xFFFFFFF1\n bx r0"); }
APART void bad_return(void) { raise(return_wrongly); }
APART void unprivileged(void) { SET(control, 1); REGISTER(0xE000E100) = 1; }
APART void reset_chip(void) { REGISTER(0xE000ED0C) = 0x05FA0004; }
APART void own_event(void) { __asm__ volatile("sev\n wfe"); }

__attribute__((aligned(32))) volatile uint8_t guarded[64];

/* The first 32 bytes of `guarded` get the permissions `ap`. */
APART void protect(uint32_t ap) {
    REGISTER(0xE000ED9C) = (uint32_t)guarded | 16 | 3;
    REGISTER(0xE000EDA0) = 1 << 28 | ap << 24 | 4 << 1 | 1;
    REGISTER(0xE000ED94) = 5;
    SETTLE();
}

APART void protect_v8(uint32_t ap) {
    REGISTER(0xE000ED98) = 2;
    REGISTER(0xE000ED9C) = (uint32_t)guarded | ap << 1;
    REGISTER(0xE000EDA0) = (uint32_t)guarded | 1;
    REGISTER(0xE000ED94) = 5;
    SETTLE();
}

/* Flash may be read, but not run. */
APART void never_execute(void) {
    REGISTER(0xE000ED9C) = 16;
    REGISTER(0xE000EDA0) = 1 << 28 | 3 << 24 | 15 << 1 | 1;
    REGISTER(0xE000ED94) = 5;
    SETTLE();
}

APART uint32_t touch(uint8_t index, uint8_t writes) { return writes ? guarded[index] = 1 : guarded[index]; }
APART uint32_t protect_if(uint8_t wanted) { return wanted ? (protect(0), 0) : touch(0, 1); }

/* A short function, for an interrupt to land in. */
APART uint32_t sample(uint8_t index) { return guarded[32 + (index & 7)]; }

/* For QEMU: prints the digest of every schedule through semihosting, and exits. */
APART int main(void) {
    static uint32_t digests[SCHEDULES];
    for (int n = 0; n < SCHEDULES; n++) digests[n] = schedule(n);
    for (int n = 0; n < SCHEDULES; n++)
        for (int shift = 28; shift >= -4; shift -= 4) {
            char letter = shift < 0 ? '\n' : "0123456789abcdef"[digests[n] >> shift & 15];
            __asm__ volatile("movs r0, #3\n mov r1, %0\n bkpt 0xAB" ::"r"(&letter) : "r0", "r1", "memory");
        }
    __asm__ volatile("movs r0, #0x18\n ldr r1, =0x20026\n bkpt 0xAB\n .ltorg");
    return 0;
}

extern uint32_t bss_start[], bss_end[];

void reset(void) {
    for (volatile uint32_t *word = bss_start; word < bss_end;) *word++ = 0;
    REGISTER(0xE000ED88) = 0xF << 20;
    SETTLE();
    main();
}

__attribute__((section(".vectors"), used)) static void *const vectors[17 + IRQS] = {
    stack_top, reset, handler, [11] = handler, [14 ... 15 + IRQS] = handler, dispatch};
