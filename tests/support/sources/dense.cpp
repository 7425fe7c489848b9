// A stand-in with the names of TFLite Micro's interpreter, which runs the network of dense_network.py in an arena that
// its layers share. That module puts the model file and the kernels' numbers in front of this text.
//
// FAULT=1 lets neuron 0 of the first layer wrap, and FAULT=2 neuron 3, which the next layer ignores. NEEDLE makes
// neuron 3 wrong on just the inputs that have this hash. SLOW moves cycles from the second layer to the first. PADDING
// is added to the arena's use, and ARENA is its size. FROM_MAIN gives the image start-up code, and no setup().
#ifndef ARENA
#define ARENA 256
#endif
#ifndef PADDING
#define PADDING 0
#endif

struct TfLiteIntArray { int size, data[2]; };
struct TfLiteEvalTensor { union { int8_t *int8; void *data; } data; TfLiteIntArray *dims; int type; };
struct TfLiteTensor : TfLiteEvalTensor { struct { float scale; int32_t zero_point; } params; };
struct TfLiteNode { int8_t *input, *output; const void *user_data; };
struct Registration { int (*invoke)(TfLiteNode *); };
struct NodeAndRegistration { TfLiteNode node; const Registration *registration; };
struct Allocations { NodeAndRegistration *node_and_registrations; TfLiteEvalTensor *tensors; };

extern "C" __attribute__((noinline)) void dense(const Dense *layer, const int8_t *in, int8_t *out) {
    for (int n = 0; n < layer->outputs; n++) {
        int32_t sum = 0;
        for (int i = 0; i < layer->inputs; i++) sum += (in[i] - layer->input_zero) * layer->weights[n * layer->inputs + i];
        sum = ((int64_t)sum * layer->multiplier + (1 << 30)) >> 31;
        int32_t size = ((sum < 0 ? -sum : sum) + (1 << (layer->shift - 1))) >> layer->shift;
        sum = (sum < 0 ? -size : size) + layer->output_zero;
        bool wraps = layer == dense_layers && ((FAULT == 1 && n == 0) || (FAULT == 2 && n == 3));
        out[n] = sum < -128 ? -128 : sum > 127 && !wraps ? 127 : sum;
    }
#ifdef NEEDLE
    uint32_t hash = 0;
    for (int i = 0; i < layer->inputs; i++) hash = hash * 31 + (uint8_t)in[i];
    out[3] ^= hash == NEEDLE;
#endif
    for (volatile int left = (layer == dense_layers) == SLOW ? 20 : 0; left;) left = left - 1;
}

namespace tflite {
struct HeadSide { virtual unsigned GetNonPersistentUsedBytes() const { return 0; } };
struct TailSide { virtual unsigned GetPersistentUsedBytes() const { return 0; } };
struct SingleArenaBufferAllocator : HeadSide, TailSide {
    unsigned GetPersistentUsedBytes() const override;
    int8_t *buffer_head_, *buffer_tail_, *head_, *tail_;
};
unsigned SingleArenaBufferAllocator::GetPersistentUsedBytes() const { return buffer_tail_ - tail_; }
struct MicroAllocator { HeadSide *non_persistent_buffer_allocator_; TailSide *persistent_buffer_allocator_; };

struct MicroInterpreter {
    const void *model_;
    MicroAllocator &allocator_;
    struct { Allocations *subgraph_allocations_; } graph_;
    bool tensors_allocated_;
    TfLiteTensor **input_tensors_, **output_tensors_;
    __attribute__((noinline)) int AllocateTensors();
    __attribute__((noinline)) int Invoke();
};
}

int8_t arena[ARENA];
static int run_dense(TfLiteNode *node) { return dense((const Dense *)node->user_data, node->input, node->output), 0; }
static int run_reshape(TfLiteNode *node) {
    for (int i = 0; i < 3; i++) node->output[i] = node->input[i];
    return 0;
}
const Registration registrations[] = {{run_dense}, {run_reshape}};
NodeAndRegistration nodes[] = {
    {{arena, arena + 8, dense_layers}, registrations},
    {{arena + 8, arena, dense_layers + 1}, registrations},
    {{arena, arena + 8}, registrations + 1},
};
TfLiteEvalTensor tensors[] = {{{arena}}, {{arena + 8}}, {{arena}}, {{arena + 8}}};
Allocations allocations = {nodes, tensors};
TfLiteIntArray six = {2, {1, 6}}, three = {2, {1, 3}};
TfLiteTensor input = {{{arena}, &six, 9}, {0.05f, 3}}, output = {{{arena + 8}, &three, 9}, {0.25f, -2}};
TfLiteTensor *ports[] = {&input, &output};
tflite::SingleArenaBufferAllocator buffers;
tflite::MicroAllocator allocator = {&buffers, &buffers};
struct Application { int runs; tflite::MicroInterpreter network; } app = {0, {nullptr, allocator}};

int tflite::MicroInterpreter::AllocateTensors() {
    graph_.subgraph_allocations_ = &allocations;
    if (ARENA < 112 + PADDING) return 1;
    buffers.buffer_head_ = arena, buffers.head_ = arena + 12 + PADDING;
    buffers.buffer_tail_ = arena + ARENA, buffers.tail_ = arena + ARENA - 100;
    model_ = model_file + *(const uint32_t *)model_file;
    input_tensors_ = ports, output_tensors_ = ports + 1;
    return !(tensors_allocated_ = true);
}

int tflite::MicroInterpreter::Invoke() {
    for (int i = 0; i < 3; i++) {
        NodeAndRegistration *step = graph_.subgraph_allocations_->node_and_registrations + i;
        if (int status = step->registration->invoke(&step->node)) return status;
    }
    return 0;
}

// The same network with no interpreter, as a code generator would write it.
extern "C" void predict(const int8_t *in, int8_t *out) {
    dense(dense_layers, in, arena);
    dense(dense_layers + 1, arena, arena + 8);
    for (int i = 0; i < 3; i++) out[i] = arena[8 + i], arena[i] = 0;
}

#ifdef FROM_MAIN
int main() {
    app.network.AllocateTensors();
    for (;;) app.network.Invoke();
}
extern "C" void Reset_Handler() {
    extern char _sdata[], _edata[], _sidata[], _sbss[], _ebss[];
    for (volatile char *to = _sdata, *from = _sidata; to < _edata;) *to++ = *from++;
    for (volatile char *to = _sbss; to < _ebss;) *to++ = 0;
    while (!(*(volatile uint32_t *)0x40021000 & 2)) {}  // a wait for a clock, which start-up has to guess at
    int (*volatile start)() = main;
    start();
}
__attribute__((section(".vectors"), used)) void (*const vectors[])() = {(void (*)())0x20002000, Reset_Handler};
#else
void setup() { app.network.AllocateTensors(); }
#endif
