#include "mcu_agent.h"

#include <stddef.h>

#define VERSION 1
#define FRAME_BYTES (MCU_AGENT_BUFFER_BYTES > 8192 ? 4096 : MCU_AGENT_BUFFER_BYTES / 16 * 8)
#define REQUEST_BYTES 18
#define REPLY_BYTES 12
#define CRC_OF_A_GOOD_FRAME 0x2144DF1CUL
#define PAINT ((word)0xC5C5C5C5UL)
#define NOINLINE __attribute__((noinline))

enum { HELLO, EXCHANGE, RESET };
enum { OK, NOT_CONNECTED, FAULT, STEP_FAILED };
enum { CALL, GATHER, SCATTER, FILL, GUARD, SUM, WATCH, SUM_FLASH };

typedef uintptr_t word;

struct step {
    word kind, to, from, size, stride;
};

/* The host writes this at the start of the workspace. */
struct job {
    word function, returns_float, stack_floor, stack_top, step_count;
    word arguments[16];
#ifdef __ARM_PCS_VFP
    float floats[16];
#endif
    uint32_t ticks, value[2];
    struct step steps[];
};

static union {
    uint8_t bytes[MCU_AGENT_BUFFER_BYTES];
    uint64_t alignment;
} mcu_agent_buffer;

static struct {
    uint32_t sequence, detail;
    uint16_t row;
    uint8_t connected, status, run;
} mcu_agent_state;

#define FRAME mcu_agent_buffer.bytes
#define JOB ((volatile struct job *)(mcu_agent_buffer.bytes + FRAME_BYTES))
#define STATE mcu_agent_state

/* The yardstick returns the stack pointer in a known time, which tells the host what a call costs around it. */
#if defined(__arm__)
__attribute__((naked)) static void mcu_agent_yardstick(void) { __asm__("mov r0, sp\n bx lr"); }
#define FLASH_BYTE(address) (*(const volatile uint8_t *)(address))
#define RESTART() (*(volatile uint32_t *)0xE000ED0C = 0x05FA0004) /* AIRCR.SYSRESETREQ */
#elif defined(__riscv)
__attribute__((naked)) static void mcu_agent_yardstick(void) { __asm__("mv a0, sp\n ret"); }
#define FLASH_BYTE(address) (*(const volatile uint8_t *)(address))
#define RESTART() __asm__("csrci mstatus, 8\n tail _start") /* the architecture has no reset for software */
#elif defined(__AVR__)
#include <avr/pgmspace.h>
__attribute__((naked)) static void mcu_agent_yardstick(void) { __asm__("in r24, __SP_L__\n in r25, __SP_H__\n ret"); }
#ifdef RAMPZ
#define FLASH_BYTE(address) pgm_read_byte_far(address)
#else
#define FLASH_BYTE(address) pgm_read_byte((word)(address))
#endif
#define RESTART() __asm__("cli\n jmp 0") /* the watchdog would trap some Arduino bootloaders in a loop */
#else                                    /* a host build, for fuzzing */
static void mcu_agent_yardstick(void) {}
#define FLASH_BYTE(address) (*(const uint8_t *)(word)(address))
#define RESTART() __builtin_trap()
#endif

NOINLINE void mcu_agent_reset(void) {
    RESTART();
    for (;;) __asm__ volatile("");
}

/* CRC-32 as in zlib, four bits at a time. */
NOINLINE static uint32_t mcu_crc_byte(uint32_t crc, uint8_t byte) {
    static const uint32_t mcu_agent_crc_table[16] = {
        0x00000000, 0x1DB71064, 0x3B6E20C8, 0x26D930AC, 0x76DC4190, 0x6B6B51F4, 0x4DB26158, 0x5005713C,
        0xEDB88320, 0xF00F9344, 0xD6D6A3E8, 0xCB61B38C, 0x9B64C2B0, 0x86D3D2D4, 0xA00AE278, 0xBDBDF21C,
    };
    crc = ~crc ^ byte;
    crc = crc >> 4 ^ mcu_agent_crc_table[crc & 15];
    return ~(crc >> 4 ^ mcu_agent_crc_table[crc & 15]);
}

NOINLINE static uint32_t mcu_get(const volatile uint8_t *bytes, uint8_t size) {
    uint32_t value = 0;
    while (size--) value = value << 8 | bytes[size];
    return value;
}

NOINLINE static void mcu_put(volatile uint8_t *bytes, uint32_t value) {
    for (uint8_t i = 0; i < 4; i++, value >>= 8) bytes[i] = (uint8_t)value;
}

NOINLINE static void mcu_copy(word to, word from, word size) {
    while (size--) *(volatile uint8_t *)to++ = *(volatile uint8_t *)from++;
}

#define SIXTEEN(x) x(0), x(1), x(2), x(3), x(4), x(5), x(6), x(7), x(8), x(9), x(10), x(11), x(12), x(13), x(14), x(15)
#define WORD_TYPE(i) word
#define WORD_VALUE(i) JOB->arguments[i]
#ifdef __ARM_PCS_VFP
#define FLOAT_TYPE(i) float
#define FLOAT_VALUE(i) JOB->floats[i]
#define TYPES SIXTEEN(WORD_TYPE), SIXTEEN(FLOAT_TYPE)
#define VALUES SIXTEEN(WORD_VALUE), SIXTEEN(FLOAT_VALUE)
#else
#define TYPES SIXTEEN(WORD_TYPE)
#define VALUES SIXTEEN(WORD_VALUE)
#endif

#ifdef __ARM_PCS_VFP
static volatile struct floats { double d[4]; } mcu_agent_floats; /* the most that comes back in registers */
#endif

/* Every function is called as if it took the most arguments; it ignores those that it does not have. */
NOINLINE static void mcu_call(void) {
    volatile uint8_t gap[64]; /* keeps the agent's other frames above the painted stack */
    union { uint64_t integer; double real; uint32_t words[2]; } value;
    uint32_t before;
    gap[0] = gap[63] = 0;
#ifdef __ARM_PCS_VFP
    if (JOB->returns_float) {
        struct floats floats;
        before = mcu_port_cycles();
        floats = ((struct floats (*)(TYPES))JOB->function)(VALUES);
        JOB->ticks = mcu_port_cycles() - before;
        value.real = floats.d[0];
        for (uint8_t i = 0; i < 4; i++) mcu_agent_floats.d[i] = floats.d[i];
    } else
#endif
    {
        before = mcu_port_cycles();
        value.integer = ((uint64_t (*)(TYPES))JOB->function)(VALUES);
        JOB->ticks = mcu_port_cycles() - before;
    }
    JOB->value[0] = value.words[0];
    JOB->value[1] = value.words[1];
    (void)gap[0];
}

/* Any step but CALL. Returns 0 if it found a change. */
NOINLINE static uint8_t mcu_take_step(const volatile struct step *step) {
    word kind = step->kind, to = step->to, from = step->from, size = step->size, advance = step->stride * STATE.row;
    uint32_t crc = 0, address = from + ((uint32_t)step->stride << 16);
    if (kind == GATHER) from += advance;
    if (kind == SCATTER) to += advance;
    if (kind <= SCATTER) {
        mcu_copy(to, from, size);
        return 1;
    }
    for (word i = 0; i < size; i++) {
        if (kind == FILL) ((volatile uint8_t *)to)[i] = (uint8_t)from;
        else if (kind == SUM_FLASH) crc = mcu_crc_byte(crc, FLASH_BYTE(address + i));
        else if (kind != GUARD) crc = mcu_crc_byte(crc, ((volatile uint8_t *)from)[i]);
        else if (((volatile uint8_t *)to)[i] != (uint8_t)from) return 0;
    }
    if (kind == WATCH) return crc == mcu_get((uint8_t *)to, 4);
    if (kind >= SUM) mcu_put((uint8_t *)to, crc);
    return 1;
}

/* Leaves the lowest address of the stack that was written in `detail`, unless a step fails. */
NOINLINE static void mcu_run(uint16_t rows) {
    volatile word *floor = (word *)JOB->stack_floor, *top = (word *)JOB->stack_top, *lowest;
    for (lowest = floor; lowest < top; lowest++) *lowest = PAINT;
    STATE.status = OK;
    for (STATE.row = 0; STATE.row < rows; STATE.row++) {
        for (word i = 0; i < JOB->step_count; i++) {
            if (JOB->steps[i].kind == CALL) {
                mcu_call();
            } else if (!mcu_take_step(&JOB->steps[i])) {
                STATE.status = STEP_FAILED;
                STATE.detail = (uint32_t)i;
                return;
            }
        }
    }
    for (lowest = floor; lowest < top && *lowest == PAINT;) lowest++;
    STATE.detail = (uint32_t)(word)lowest;
}

/* A reply is its header, `size` bytes at `data`, then its CRC. It is encoded from there, and so needs no buffer. */
NOINLINE static uint8_t mcu_reply_byte(size_t i, word data, size_t size) {
    if (i < REPLY_BYTES) return FRAME[i];
    return i - REPLY_BYTES < size ? *(volatile uint8_t *)(data + i - REPLY_BYTES) : FRAME[i - size];
}

NOINLINE static void mcu_reply(uint8_t status, word data, size_t size) {
    size_t i, length, total = REPLY_BYTES + size + 4;
    uint32_t crc = 0;
    mcu_put(FRAME + 4, status | (uint32_t)STATE.run << 8 | (uint32_t)STATE.row << 16);
    mcu_put(FRAME + 8, STATE.detail);
    for (i = 0; i < total - 4; i++) crc = mcu_crc_byte(crc, mcu_reply_byte(i, data, size));
    mcu_put(FRAME + REPLY_BYTES, crc);

    mcu_port_write(0);
    for (i = 0; i <= total; i += length < 254) { /* COBS */
        for (length = 0; length < 254 && i + length < total && mcu_reply_byte(i + length, data, size);) length++;
        mcu_port_write((uint8_t)(length + 1));
        for (size_t end = i + length; i < end; i++) mcu_port_write(mcu_reply_byte(i, data, size));
    }
    mcu_port_write(0);
}

NOINLINE static void mcu_serve(size_t size) {
    uint32_t sequence = mcu_get(FRAME, 4);
    uint8_t kind = FRAME[4], number = FRAME[5];
    if (kind == RESET) mcu_agent_reset();
    if (kind == HELLO) {
        uint8_t *about = FRAME + 16; /* after the reply's header and CRC */
        mcu_put(about, VERSION | sizeof(word) << 8 | (uint32_t)FRAME_BYTES << 16);
        mcu_put(about + 4, (uint32_t)(word)JOB);
        mcu_put(about + 8, (uint32_t)MCU_AGENT_BUFFER_BYTES - FRAME_BYTES);
        mcu_put(about + 12, (uint32_t)(word)mcu_agent_yardstick);
        STATE.connected = 1;
        STATE.sequence = sequence;
        mcu_reply(STATE.status, (word)about, 16);
    } else if (STATE.status == FAULT || !STATE.connected) {
        mcu_reply(STATE.status == FAULT ? FAULT : NOT_CONNECTED, 0, 0);
    } else if (kind == EXCHANGE && sequence - STATE.sequence - 1 < 0x80000000UL) { /* else an echo of an old one */
        STATE.sequence = sequence;
        mcu_copy(mcu_get(FRAME + 8, 4), (word)(FRAME + REQUEST_BYTES), size - REQUEST_BYTES - 4);
        if (number && number != STATE.run) { /* a run that is asked for again is not made again */
            STATE.run = number;
            mcu_run((uint16_t)mcu_get(FRAME + 6, 2));
        }
        mcu_reply(STATE.status, mcu_get(FRAME + 12, 4), mcu_get(FRAME + 16, 2));
    }
}

void mcu_agent_run(void) {
    for (;;) {
        size_t size = 0;
        uint32_t crc = 0;
        uint8_t byte, left = 0, code = 0xFF, too_long = 0;
        while ((byte = mcu_port_read()) != 0) { /* COBS */
            if (left == 0) {
                uint8_t implies_zero = code != 0xFF;
                code = byte, left = byte - 1, byte = 0;
                if (!implies_zero) continue;
            } else {
                left--;
            }
            if (size == FRAME_BYTES) {
                too_long = 1;
            } else {
                FRAME[size++] = byte;
                crc = mcu_crc_byte(crc, byte);
            }
        }
        if (!too_long && left == 0 && size >= REQUEST_BYTES + 4 && crc == CRC_OF_A_GOOD_FRAME) mcu_serve(size);
    }
}

void mcu_agent_fault(uint32_t pc) {
    STATE.status = FAULT;
    STATE.detail = pc;
    mcu_agent_run();
}
