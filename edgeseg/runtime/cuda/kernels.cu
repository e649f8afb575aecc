// Pre- and post-processing kernels. Each takes one struct, which kernels.py also declares, and runs
// one thread for each output pixel. The tests also compile this file for the host.

typedef unsigned char uint8;
typedef long long int64;

struct LinearSample {
    int first, second;
    float weight;  // the weight of `second`
};

__device__ int64 get_thread_index() { return (int64)blockIdx.x * blockDim.x + threadIdx.x; }

// The two source indices for a target index, with half-pixel centres as in OpenCV and PyTorch.
__device__ LinearSample get_linear_sample(int index, int source, int target) {
    float position = fmaxf((index + 0.5f) * ((float)source / target) - 0.5f, 0.0f);
    int first = min((int)position, source - 1);
    return {first, min(first + 1, source - 1), position - first};
}

__device__ float interpolate(float first, float second, float weight) {
    return first + weight * (second - first);
}

__device__ float round_to_uint8(float value) { return rintf(fminf(fmaxf(value, 0.0f), 255.0f)); }

struct ResizeFrameArguments {
    const uint8* pixels;  // the first blue or luma sample
    const uint8* chroma;  // the first of U and V; null if the frame is not YUV
    uint8* image;
    int64 row_stride, column_stride, channel_stride;  // in bytes; may be negative
    int frame_width, frame_height, width, height;
    int halving_count;
    int chroma_row_shift, is_v_first, is_full_range;
    int red_column, red_row;  // within a 2x2 Bayer cell; negative for other formats
};

// Bilinear demosaicing. As in OpenCV, a border pixel repeats its inner neighbour.
__device__ void demosaic(const ResizeFrameArguments& args, int x, int y, float* bgr) {
    x = x < 1 ? 1 : min(x, args.frame_width - 2);
    y = y < 1 ? 1 : min(y, args.frame_height - 2);
    int64 row_stride = args.row_stride, column_stride = args.column_stride;
    const uint8* pixel = args.pixels + y * row_stride + x * column_stride;
    int horizontal_sum = pixel[-column_stride] + pixel[column_stride];
    int vertical_sum = pixel[-row_stride] + pixel[row_stride];
    bool is_red_column = (x & 1) == args.red_column, is_red_row = (y & 1) == args.red_row;
    int row_channel = is_red_row ? 2 : 0;  // the channel that alternates with green in this row
    if (is_red_column == is_red_row) {
        int corners = pixel[-row_stride - column_stride] + pixel[-row_stride + column_stride] +
                      pixel[row_stride - column_stride] + pixel[row_stride + column_stride];
        bgr[row_channel] = *pixel;
        bgr[1] = (horizontal_sum + vertical_sum + 2) / 4;
        bgr[2 - row_channel] = (corners + 2) / 4;
    } else {
        bgr[row_channel] = (horizontal_sum + 1) / 2;
        bgr[1] = *pixel;
        bgr[2 - row_channel] = (vertical_sum + 1) / 2;
    }
}

__device__ void read_bgr(const ResizeFrameArguments& args, int x, int y, float* bgr) {
    if (args.red_row >= 0) return demosaic(args, x, y, bgr);
    const uint8* pixel = args.pixels + y * args.row_stride + x * args.column_stride;
    if (!args.chroma) {
        for (int channel = 0; channel < 3; ++channel)
            bgr[channel] = pixel[channel * args.channel_stride];
        return;
    }
    // Two adjacent pixels share U and V. The coefficients are those of BT.601.
    const uint8* pair = args.chroma + (y >> args.chroma_row_shift) * args.row_stride +
                        (x & ~1) * args.column_stride;
    float luma = args.is_full_range ? *pixel : 1.164f * fmaxf(*pixel - 16.0f, 0.0f);
    float chroma_scale = args.is_full_range ? 224.0f / 255.0f : 1.0f;
    float u = chroma_scale * (pair[args.is_v_first * args.column_stride] - 128.0f);
    float v = chroma_scale * (pair[!args.is_v_first * args.column_stride] - 128.0f);
    bgr[0] = round_to_uint8(luma + 2.018f * u);
    bgr[1] = round_to_uint8(luma - 0.391f * u - 0.813f * v);
    bgr[2] = round_to_uint8(luma + 1.596f * v);
}

// Reads a pixel of the frame after `halving_count` halvings, each rounded as in OpenCV.
template <int halving_count>
__device__ void read_halved(const ResizeFrameArguments& args, int x, int y, float* bgr) {
    float sums[3] = {}, part[3];
#pragma unroll 1
    for (int corner = 0; corner < 4; ++corner) {
        read_halved<halving_count - 1>(args, 2 * x + corner % 2, 2 * y + corner / 2, part);
        for (int channel = 0; channel < 3; ++channel) sums[channel] += part[channel];
    }
    for (int channel = 0; channel < 3; ++channel)
        bgr[channel] = floorf(0.25f * sums[channel] + 0.5f);
}

template <>
__device__ void read_halved<0>(const ResizeFrameArguments& args, int x, int y, float* bgr) {
    read_bgr(args, x, y, bgr);
}

// Converts a frame of any size, strides and pixel format to the network's BGR input.
extern "C" __global__ void resize_frame(ResizeFrameArguments args) {
    int64 index = get_thread_index();
    if (index >= (int64)args.width * args.height) return;
    LinearSample x = get_linear_sample((int)index % args.width,
                                       args.frame_width >> args.halving_count, args.width);
    LinearSample y = get_linear_sample((int)index / args.width,
                                       args.frame_height >> args.halving_count, args.height);
    float corners[4][3];
    for (int corner = 0; corner < 4; ++corner) {
        int column = corner % 2 ? x.second : x.first, row = corner / 2 ? y.second : y.first;
        if (args.halving_count == 0) read_halved<0>(args, column, row, corners[corner]);
        else if (args.halving_count == 1) read_halved<1>(args, column, row, corners[corner]);
        else read_halved<2>(args, column, row, corners[corner]);
    }
    for (int channel = 0; channel < 3; ++channel) {
        float top = interpolate(corners[0][channel], corners[1][channel], x.weight);
        float bottom = interpolate(corners[2][channel], corners[3][channel], x.weight);
        args.image[3 * index + channel] = (uint8)(interpolate(top, bottom, y.weight) + 0.5f);
    }
}

struct ArgmaxArguments {
    const float* logits;
    float* logits_copy;
    int* argmax_indices;
    int* nonfinite_flag;
    int class_count, cell_count;
    // Written to `nonfinite_flag` if a logit is not finite, so the flag never needs clearing.
    int batch_id;
};

// Copies the logits before the next batch overwrites them, checks that they are finite, and takes
// their argmax, in one pass.
extern "C" __global__ void argmax(ArgmaxArguments args) {
    int64 cell = get_thread_index();
    if (cell >= args.cell_count) return;
    float best_logit = 0.0f;
    int best_class = 0;
    for (int class_index = 0; class_index < args.class_count; ++class_index) {
        int64 index = (int64)class_index * args.cell_count + cell;
        float value = args.logits[index];
        args.logits_copy[index] = value;
        if (!(fabsf(value) <= 3.4028234e38f)) *args.nonfinite_flag = args.batch_id;
        if (class_index == 0 || value > best_logit) best_logit = value, best_class = class_index;
    }
    args.argmax_indices[cell] = best_class;
}

struct UpsampleArgmaxArguments {
    const float* logits;
    const int* argmax_indices;
    void* mask;         // uint8, or uint16 past 256 classes; may be null
    float* confidence;  // may be null
    int class_count, source_width, source_height, width, height;
};

// Fuses bilinear upsampling, argmax and softmax, so the full-size logits are never stored.
extern "C" __global__ void upsample_argmax(UpsampleArgmaxArguments args) {
    int64 index = get_thread_index();
    if (index >= (int64)args.width * args.height) return;
    LinearSample x = get_linear_sample((int)index % args.width, args.source_width, args.width);
    LinearSample y = get_linear_sample((int)index / args.width, args.source_height, args.height);
    int top_left = y.first * args.source_width + x.first;
    int top_right = y.first * args.source_width + x.second;
    int bottom_left = y.second * args.source_width + x.first;
    int bottom_right = y.second * args.source_width + x.second;

    // A class that is the maximum at all four corners is the maximum between them, so most pixels
    // need no interpolation.
    int best_class = args.confidence ? 0 : args.argmax_indices[top_left];
    if (args.confidence || best_class != args.argmax_indices[top_right] ||
        best_class != args.argmax_indices[bottom_left] ||
        best_class != args.argmax_indices[bottom_right]) {
        float best_logit = 0.0f, exp_sum = 0.0f;
        for (int class_index = 0; class_index < args.class_count; ++class_index) {
            const float* plane =
                args.logits + (int64)class_index * args.source_width * args.source_height;
            float value = interpolate(
                interpolate(plane[top_left], plane[top_right], x.weight),
                interpolate(plane[bottom_left], plane[bottom_right], x.weight), y.weight);
            bool is_best = class_index == 0 || value > best_logit;
            if (args.confidence) {
                float ratio = expf(-fabsf(value - best_logit));
                exp_sum = is_best ? exp_sum * ratio + 1.0f : exp_sum + ratio;
            }
            if (is_best) best_logit = value, best_class = class_index;
        }
        if (args.confidence) args.confidence[index] = 1.0f / exp_sum;
    }
    if (!args.mask) return;
    if (args.class_count <= 256) ((uint8*)args.mask)[index] = (uint8)best_class;
    else ((unsigned short*)args.mask)[index] = (unsigned short)best_class;
}

struct ResizeNearestArguments {
    const uint8* source_mask;
    uint8* mask;
    int source_width, source_height, width, height;
};

// Nearest-neighbour resizing, for a model whose graph makes the mask.
extern "C" __global__ void resize_nearest(ResizeNearestArguments args) {
    int64 index = get_thread_index();
    if (index >= (int64)args.width * args.height) return;
    int64 column = (2 * (index % args.width) + 1) * args.source_width / (2 * args.width);
    int64 row = (2 * (index / args.width) + 1) * args.source_height / (2 * args.height);
    args.mask[index] = args.source_mask[row * args.source_width + column];
}
