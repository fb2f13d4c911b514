#include "client/cli/bench/models.h"

#include "base/util.h"

#include <string.h>

static void add(model *m, uint64_t len)
{
    m->lens[m->count++] = len;
}

static void linear(model *m, uint64_t inputs, uint64_t outputs)
{
    add(m, outputs * inputs);
    add(m, outputs);
}

/* A batch or layer norm's scale and shift. */
static void norm(model *m, uint64_t width)
{
    add(m, width);
    add(m, width);
}

static void conv_and_norm(model *m, uint64_t inputs, uint64_t outputs, uint64_t kernel)
{
    add(m, outputs * inputs * kernel * kernel);
    norm(m, outputs);
}

/* He et al., "Deep Residual Learning for Image Recognition", 2015. */
static void resnet50(model *m)
{
    static const int blocks[] = {3, 4, 6, 3};
    uint64_t channels = 64, width = 64;
    conv_and_norm(m, 3, channels, 7);
    for (size_t stage = 0; stage < COUNT_OF(blocks); stage++, width *= 2) {
        for (int block = 0; block < blocks[stage]; block++) {
            conv_and_norm(m, channels, width, 1);
            conv_and_norm(m, width, width, 3);
            conv_and_norm(m, width, 4 * width, 1);
            if (block == 0)
                conv_and_norm(m, channels, 4 * width, 1); /* the shortcut */
            channels = 4 * width;
        }
    }
    linear(m, channels, 1000);
}

/* Simonyan and Zisserman, "Very Deep Convolutional Networks for Large-Scale Image Recognition",
 * 2014. */
static void vgg16(model *m)
{
    static const uint64_t channels[] = {3,   64,  64,  128, 128, 256, 256,
                                        256, 512, 512, 512, 512, 512, 512};
    for (size_t i = 1; i < COUNT_OF(channels); i++)
        linear(m, channels[i - 1] * 3 * 3, channels[i]);
    linear(m, channels[COUNT_OF(channels) - 1] * 7 * 7, 4096);
    linear(m, 4096, 4096);
    linear(m, 4096, 1000);
}

/* Devlin et al., "BERT", 2018: the uncased encoder with its pooler. */
static void bert_base(model *m)
{
    const uint64_t hidden = 768, words = 30522, positions = 512, segments = 2;
    add(m, words * hidden);
    add(m, positions * hidden);
    add(m, segments * hidden);
    norm(m, hidden);
    for (int layer = 0; layer < 12; layer++) {
        for (int i = 0; i < 4; i++) /* query, key, value, output */
            linear(m, hidden, hidden);
        norm(m, hidden);
        linear(m, hidden, 4 * hidden);
        linear(m, 4 * hidden, hidden);
        norm(m, hidden);
    }
    linear(m, hidden, hidden);
}

model model_named(const char *name)
{
    model m = {0};
    if (strcmp(name, "resnet50") == 0)
        resnet50(&m);
    else if (strcmp(name, "vgg16") == 0)
        vgg16(&m);
    else if (strcmp(name, "bert-base") == 0)
        bert_base(&m);
    return m;
}
