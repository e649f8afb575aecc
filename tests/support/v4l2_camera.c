// Preloaded, this handles V4L2 requests for /dev/zero, which then is a YUYV camera whose buffers
// hold zeros. It runs at 50 frames a second, and is unplugged at its thirtieth frame.
// If CAMERA_FRAME names a file, it takes any pixel format and its buffers hold that file. Every
// second Motion JPEG frame is then truncated.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/videodev2.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static struct v4l2_pix_format format = {640, 480, V4L2_PIX_FMT_YUYV, V4L2_FIELD_NONE, 1280, 614400};
static unsigned frames, buffers, frame_bytes;
static int camera_file = -1;

void* mmap(void* address, size_t length, int protection, int flags, int file, off_t offset) {
    void* (*real)(void*, size_t, int, int, int, off_t) = dlsym(RTLD_NEXT, "mmap");
    void* memory = NULL;
    if (file < 0 || file != camera_file || !getenv("CAMERA_FRAME")) {
        memory = real(address, length, protection, flags, file, offset);
    } else {
        memory = real(address, length, protection | PROT_WRITE, flags, file, offset);
        FILE* frame = fopen(getenv("CAMERA_FRAME"), "rb");
        frame_bytes = fread(memory, 1, length, frame);
        fclose(frame);
    }
    return memory;
}

int ioctl(int file, unsigned long request, void* data) {
    if (_IOC_TYPE(request) != 'V') {
        int (*real)(int, unsigned long, void*) = dlsym(RTLD_NEXT, "ioctl");
        return real(file, request, data);
    }
    struct v4l2_buffer* buffer = data;
    struct v4l2_pix_format* requested = &((struct v4l2_format*)data)->fmt.pix;
    struct timespec now;
    switch ((unsigned)request) {
    case VIDIOC_QUERYCAP:
        ((struct v4l2_capability*)data)->capabilities = V4L2_CAP_VIDEO_CAPTURE | V4L2_CAP_STREAMING;
        return 0;
    case VIDIOC_S_FMT:
        if (getenv("CAMERA_FRAME")) format.pixelformat = requested->pixelformat;
        format.width = requested->width, format.height = requested->height;
        format.bytesperline = 2 * format.width, format.sizeimage = 2 * format.width * format.height;
        // fall through
    case VIDIOC_G_FMT:
        *requested = format;
        return 0;
    case VIDIOC_G_PARM:
    case VIDIOC_S_PARM:
        ((struct v4l2_streamparm*)data)->parm.capture.timeperframe = (struct v4l2_fract){1, 50};
        return 0;
    case VIDIOC_REQBUFS:
        camera_file = file;
        buffers = ((struct v4l2_requestbuffers*)data)->count;
        return 0;
    case VIDIOC_DQBUF:
        usleep(20000);
        if (++frames == 30) return errno = ENODEV, -1;
        clock_gettime(CLOCK_MONOTONIC, &now);
        buffer->timestamp = (struct timeval){now.tv_sec, now.tv_nsec / 1000};
        buffer->index = frames % buffers, buffer->bytesused = format.sizeimage;
        if (format.pixelformat == V4L2_PIX_FMT_MJPEG)
            buffer->bytesused = frames % 2 ? frame_bytes - 200 : frame_bytes;
        // fall through
    case VIDIOC_QUERYBUF:
        buffer->length = format.sizeimage, buffer->m.offset = 0;
        // fall through
    case VIDIOC_QBUF:
    case VIDIOC_STREAMON:
    case VIDIOC_STREAMOFF:
        return 0;
    }
    return errno = ENOTTY, -1;
}
