// A stand-in with the names of TFLite Micro's interpreter, for a network that remembers. Its output is the sum of its
// inputs so far, kept in a variable tensor, plus the input before this one, kept in a resource variable.
#include <stdint.h>

struct TfLiteIntArray { int size, data[1]; };
struct TfLiteEvalTensor { union { int8_t *int8; void *data; } data; TfLiteIntArray *dims; int type; };
struct TfLiteTensor : TfLiteEvalTensor { struct { float scale; int32_t zero_point; } params; };
struct Allocations { TfLiteEvalTensor *tensors; };
struct Resource { void *resource_buffer; unsigned bytes; };
struct Resources { Resource *resource_variables_; int num_resource_variables_; };

namespace tflite {
struct MicroInterpreter {
    const void *model_;
    bool tensors_allocated_;
    TfLiteTensor **input_tensors_, **output_tensors_;
    struct { Allocations *subgraph_allocations_; Resources *resource_variables_; } graph_;
    int Invoke();
};
}

// FlatBuffers: one subgraph of two tensors, of which the second is a variable.
const struct {
    uint16_t model_fields[6] = {10, 8, 0, 0, 4};
    int32_t model[2] = {12, 4}, subgraphs[2] = {1, 16};
    uint16_t graph_fields[6] = {10, 16, 4, 8, 12};
    int32_t graph[4] = {12, 28, 8, 12}, inputs[2] = {1, 0}, outputs[2] = {1, 0}, tensors[3] = {2, 12, 28};
    uint16_t plain_fields[2] = {4, 4};
    int32_t plain[1] = {4};
    uint16_t variable_fields[8] = {16, 8, 0, 0, 0, 0, 0, 4};
    int32_t variable[2] = {16, 1};
} flatbuffer;

int8_t arena[4] = {0, 0, -100, 0};
TfLiteIntArray one = {1, {1}};
TfLiteTensor input = {{{arena}, &one, 9}, {}}, output = {{{arena + 1}, &one, 9}, {}}, *ports[] = {&input, &output};
TfLiteEvalTensor tensors[] = {{{arena}, &one, 9}, {{arena + 2}, &one, 9}};
Allocations allocations = {tensors};
Resource resource = {arena + 3, 1};
Resources resources = {&resource, 1};
tflite::MicroInterpreter interpreter = {flatbuffer.model, true, ports, ports + 1, {&allocations, &resources}};

int tflite::MicroInterpreter::Invoke() {
    arena[2] += arena[0];
    arena[1] = arena[2] + 100 + arena[3];
    arena[3] = arena[0];
    return 0;
}

void *keep() { return &interpreter; }
