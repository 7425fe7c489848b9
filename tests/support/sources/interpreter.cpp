// A stand-in with the names and tensors of TFLite Micro's interpreter. Its one layer overwrites its input.
#include <stdint.h>

struct TfLiteIntArray { int size; int data[]; };
struct TfLiteTensor {
    struct { float scale; int32_t zero_point; } params;
    union { int8_t *int8; float *f; void *data; } data;
    TfLiteIntArray *dims;
    enum { kFloat32 = 1, kInt8 = 9 } type;
};

namespace tflite {
struct Model;
class MicroInterpreter {
public:
    int AllocateTensors();
    int Invoke();

private:
    const Model *model_;
    bool tensors_allocated_;
    TfLiteTensor **input_tensors_, **output_tensors_;
};
}

namespace {
// FlatBuffers: a model whose one subgraph lists one input and two outputs.
const struct {
    uint16_t model_fields[6] = {12, 8, 0, 0, 4};
    int32_t model[2] = {12, 4}, subgraphs[2] = {1, 16};
    uint16_t graph_fields[6] = {12, 12, 0, 4, 8};
    int32_t graph[3] = {12, 8, 12}, inputs[2] = {1, 0}, outputs[3] = {2, 1, 2};
} flatbuffer;
int matrix[] = {3, 1, 2, 3}, row[] = {2, 1, 2}, one[] = {1, 1};
alignas(4) int8_t arena[12];
TfLiteTensor tensors[] = {
    {{0.5f, -1}, {arena}, (TfLiteIntArray *)matrix, TfLiteTensor::kInt8},
    {{0.25f, 3}, {arena}, (TfLiteIntArray *)row, TfLiteTensor::kInt8},
    {{0, 0}, {arena + 8}, (TfLiteIntArray *)one, TfLiteTensor::kFloat32},
};
TfLiteTensor *lists[] = {tensors, tensors + 1, tensors + 2};
tflite::MicroInterpreter *volatile interpreter;
}

int tflite::MicroInterpreter::AllocateTensors() {
    model_ = (const Model *)flatbuffer.model, input_tensors_ = lists, output_tensors_ = lists + 1;
    return !(tensors_allocated_ = true);
}

int tflite::MicroInterpreter::Invoke() {
    const int8_t *in = input_tensors_[0]->data.int8;
    if (in[0] == 77) return 1;
    output_tensors_[1]->data.f[0] = in[0] / 2.0f;
    for (int i = 0; i < output_tensors_[0]->dims->data[1]; i++) output_tensors_[0]->data.int8[i] = in[3 * i + 2];
    return 0;
}

void setup() {
    static tflite::MicroInterpreter static_interpreter;
    (interpreter = &static_interpreter)->AllocateTensors();
}
