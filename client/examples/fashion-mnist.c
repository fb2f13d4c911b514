/* Trains a 784-256-10 network on Fashion-MNIST, with any number of workers and in either mode.
 *
 *     gradkv run -n 2 -- build/bin/fashion-mnist [EPOCHS [DATA-DIRECTORY]]
 *
 * Every worker shuffles alike and takes its share of each batch. It computes only gradients: gradkv
 * averages them, applies SGD with momentum, and returns the weights.
 *
 * With --job and --data-dir it takes a checkpoint after each epoch, and resumes from the newest.
 * With -o on_loss=continue workers may die at any time, and new ones join between epochs.
 *
 * The data set is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research
 * (arXiv:1708.07747), under the MIT licence. Debian has it as dataset-fashion-mnist. */
#include <cblas.h>
#include <gradkv.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <zlib.h>

enum { PIXELS = 784, HIDDEN = 256, CLASSES = 10, BATCH = 128, KEYS = 4 };
enum { TRAIN_IMAGES = 60000, TEST_IMAGES = 10000 };

static gkv *kv;

static _Noreturn void die(const char *why)
{
    fprintf(stderr, "fashion-mnist: %s\n", why);
    if (kv)
        gkv_abort(kv, why);
    exit(1);
}

static void check(gkv_status status)
{
    char why[2048];
    if (status != GKV_OK) {
        snprintf(why, sizeof why, "%s", gkv_error());
        die(why);
    }
}

/* ---- The data ------------------------------------------------------------------------------- */

typedef struct images {
    uint8_t pixels[TRAIN_IMAGES][PIXELS], labels[TRAIN_IMAGES];
    int order[TRAIN_IMAGES], count;
} images;

/* An IDX file is a header that gives its dimensions, and then the bytes. */
static void read_idx(const char *dir, const char *set, const char *kind, int dims, void *out,
                     int len)
{
    char path[4096], why[4200];
    snprintf(path, sizeof path, "%s/%s-%s-idx%d-ubyte.gz", dir, set, kind, dims);
    snprintf(why, sizeof why, "cannot read %s: install dataset-fashion-mnist", path);
    uint8_t header[16];
    gzFile file = gzopen(path, "rb");
    if (!file || gzread(file, header, 4 + 4 * dims) != 4 + 4 * dims || header[3] != dims ||
        gzread(file, out, len) != len)
        die(why);
    gzclose(file);
}

static void load(images *data, const char *dir, const char *set, int count)
{
    read_idx(dir, set, "images", 3, data->pixels, count * PIXELS);
    read_idx(dir, set, "labels", 1, data->labels, count);
    for (data->count = 0; data->count < count; data->count++) {
        data->order[data->count] = data->count;
        if (data->labels[data->count] >= CLASSES)
            die("the data set has a label above 9");
    }
}

static void shuffle(images *data)
{
    for (int i = data->count - 1; i > 0; i--) {
        int j = (int)(drand48() * (i + 1)), moved = data->order[i];
        data->order[i] = data->order[j];
        data->order[j] = moved;
    }
}

/* This worker's share of one batch, and what the network makes of it. */
typedef struct batch {
    int count, labels[BATCH];
    float input[BATCH][PIXELS], hidden[BATCH][HIDDEN], output[BATCH][CLASSES];
} batch;

static void take_share(batch *b, const images *data, int start)
{
    b->count = 0;
    for (int i = start + gkv_rank(kv); i < start + BATCH && i < data->count; i += gkv_size(kv)) {
        for (int p = 0; p < PIXELS; p++)
            b->input[b->count][p] = data->pixels[data->order[i]][p] / 255.0f;
        b->labels[b->count++] = data->labels[data->order[i]];
    }
}

/* ---- The network ---------------------------------------------------------------------------- */

typedef struct network {
    float w1[HIDDEN * PIXELS], b1[HIDDEN], w2[CLASSES * HIDDEN], b2[CLASSES];
} network;

typedef struct score {
    double loss, correct, seen;
} score;

static void randomize(float *weights, int outputs, int inputs)
{
    for (int i = 0; i < outputs * inputs; i++)
        weights[i] = (float)((2 * drand48() - 1) / sqrt(inputs));
}

/* y = x w' + bias, for `count` rows of x. */
static void linear(float *y, const float *x, const float *w, const float *bias, int count,
                   int inputs, int outputs)
{
    for (int i = 0; i < count; i++)
        memcpy(y + i * outputs, bias, outputs * sizeof *bias);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, count, outputs, inputs, 1, x, inputs, w,
                inputs, 1, y, outputs);
}

/* The gradients of that layer's w and bias, from those of y. */
static void linear_gradients(float *dw, float *dbias, const float *dy, const float *x, int count,
                             int inputs, int outputs)
{
    cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, outputs, inputs, count, 1, dy, outputs, x,
                inputs, 0, dw, inputs);
    memset(dbias, 0, outputs * sizeof *dbias);
    for (int i = 0; i < count; i++)
        cblas_saxpy(outputs, 1, dy + i * outputs, 1, dbias, 1);
}

/* Leaves the classes' probabilities in b->output. */
static void forward(const network *net, batch *b, score *total)
{
    linear(*b->hidden, *b->input, net->w1, net->b1, b->count, PIXELS, HIDDEN);
    for (int i = 0; i < b->count; i++)
        for (int h = 0; h < HIDDEN; h++)
            b->hidden[i][h] = b->hidden[i][h] > 0 ? b->hidden[i][h] : 0;
    linear(*b->output, *b->hidden, net->w2, net->b2, b->count, HIDDEN, CLASSES);

    for (int i = 0; i < b->count; i++) {
        float *out = b->output[i], sum = 0;
        int best = 0;
        for (int c = 1; c < CLASSES; c++)
            best = out[c] > out[best] ? c : best;
        float largest = out[best];
        for (int c = 0; c < CLASSES; c++)
            sum += out[c] = expf(out[c] - largest);
        for (int c = 0; c < CLASSES; c++)
            out[c] /= sum;
        total->loss -= logf(out[b->labels[i]]);
        total->correct += best == b->labels[i];
        total->seen++;
    }
}

/* The gradient of the share's mean cross-entropy. */
static void backward(const network *net, batch *b, network *grad)
{
    static float dhidden[BATCH][HIDDEN];
    for (int i = 0; i < b->count; i++)
        for (int c = 0; c < CLASSES; c++)
            b->output[i][c] = (b->output[i][c] - (c == b->labels[i])) / b->count;
    linear_gradients(grad->w2, grad->b2, *b->output, *b->hidden, b->count, HIDDEN, CLASSES);

    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, b->count, HIDDEN, CLASSES, 1, *b->output,
                CLASSES, net->w2, HIDDEN, 0, *dhidden, HIDDEN);
    for (int i = 0; i < b->count; i++)
        for (int h = 0; h < HIDDEN; h++)
            dhidden[i][h] = b->hidden[i][h] > 0 ? dhidden[i][h] : 0;
    linear_gradients(grad->w1, grad->b1, *dhidden, *b->input, b->count, PIXELS, HIDDEN);
}

/* ---- Training with gradkv ------------------------------------------------------------------- */

static network weights, gradient;

static const struct {
    const char *name, *options;
    float *weights, *gradient;
    int len;
} keys[KEYS] = {
    {"fc1.weight", "shape=256x784", weights.w1, gradient.w1, (HIDDEN * PIXELS)},
    {"fc1.bias", NULL, weights.b1, gradient.b1, HIDDEN},
    {"fc2.weight", "shape=10x256", weights.w2, gradient.w2, (CLASSES * HIDDEN)},
    {"fc2.bias", NULL, weights.b2, gradient.b2, CLASSES},
};

/* Trades all gradients for new weights in one round trip. Shares differ in size, so each is
 * weighted by its samples. */
static void exchange(int samples)
{
    gkv_op ops[KEYS];
    for (int k = 0; k < KEYS; k++)
        ops[k] = (gkv_op){.kind = GKV_PUSHPULL,
                          .key = keys[k].name,
                          .in = GKV_F32(keys[k].gradient, keys[k].len),
                          .out = GKV_F32(keys[k].weights, keys[k].len),
                          .flags = GKV_WEIGHTED,
                          .weight = samples};
    check(gkv_execute(kv, ops, KEYS, NULL));
}

static void set_learning_rate(double rate)
{
    char option[32];
    snprintf(option, sizeof option, "lr=%g", rate);
    for (int k = 0; k < KEYS; k++)
        check(gkv_configure(kv, keys[k].name, option));
}

/* Goes through the images once, and returns the score over all workers' shares. */
static score pass(const images *data, bool learn)
{
    static batch b;
    score total = {0};
    for (int start = 0; start < data->count; start += BATCH) {
        take_share(&b, data, start);
        forward(&weights, &b, &total);
        if (learn) {
            backward(&weights, &b, &gradient);
            exchange(b.count);
        }
    }
    check(gkv_allreduce(kv, "score", GKV_F64(&total, 3), NULL));
    return total;
}

/* For what only some jobs can do: checkpoints need a name and a directory, and regroup servers. */
static void check_if_supported(gkv_status status)
{
    check(status == GKV_E_UNSUPPORTED ? GKV_OK : status);
}

static void checkpoint(int64_t epochs_done)
{
    check_if_supported(gkv_checkpoint(kv, &epochs_done, sizeof epochs_done, 0, NULL));
}

/* Returns how many epochs the newest checkpoint has behind it, or -1 if there is none. */
static int64_t restore(void)
{
    int64_t epochs_done = -1;
    gkv_list *saved;
    check(gkv_restore(kv, &saved));
    if (saved && gkv_list_tensor(saved, 0)->len == sizeof epochs_done) {
        memcpy(&epochs_done, gkv_list_tensor(saved, 0)->data, sizeof epochs_done);
        if (gkv_rank(kv) == 0)
            printf("resuming after epoch %ld\n", (long)epochs_done);
    }
    gkv_list_free(saved);
    return epochs_done;
}

/* Tells a newcomer how far the others are. */
static int64_t catch_up(int64_t epochs_done)
{
    check(gkv_allreduce(kv, "epoch", GKV_I64(&epochs_done, 1), "reduce=max"));
    return epochs_done;
}

static double now_s(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
    long epochs = argc > 1 ? strtol(argv[1], NULL, 10) : 5;
    const char *dir = argc > 2 ? argv[2] : "/usr/share/datasets/fashion-mnist";
    if (epochs < 1 || argc > 3) {
        fprintf(stderr, "usage: fashion-mnist [EPOCHS [DATA-DIRECTORY]]\n");
        return 2;
    }
    static images train, test;
    load(&train, dir, "train", TRAIN_IMAGES);
    load(&test, dir, "t10k", TEST_IMAGES);
    openblas_set_num_threads(1); /* the workers are the parallelism */
    setlinebuf(stdout);

    /* Both yield to the environment, and so to `gradkv run -o lr=... -o momentum=...`. */
    const char *given_rate = getenv("GRADKV_LR");
    double rate = given_rate ? strtod(given_rate, NULL) : 0.05;
    setenv("GRADKV_MOMENTUM", "0.9", false);
    check(gkv_open(&kv, "optimizer=sgd"));
    int64_t epoch = restore(); /* first, so that init returns the checkpoint's weights */
    srand48(1);
    randomize(weights.w1, HIDDEN, PIXELS);
    randomize(weights.w2, CLASSES, HIDDEN);
    for (int k = 0; k < KEYS; k++)
        check(gkv_init(kv, keys[k].name, GKV_F32(keys[k].weights, keys[k].len), keys[k].options));

    epoch = catch_up(epoch);
    if (epoch < 0)
        checkpoint(epoch = 0); /* or a crash would leave steps that cannot be taken back */
    for (int64_t done = 0; done < epoch; done++)
        shuffle(&train);

    double start_s = now_s();
    while (epoch < epochs) {
        set_learning_rate(rate * (double)(epochs - epoch) / (double)epochs);
        shuffle(&train);
        score trained = pass(&train, true), tested = pass(&test, false);
        checkpoint(++epoch);
        if (gkv_rank(kv) == 0)
            printf("epoch %ld/%ld  loss %.4f  test accuracy %.2f%%  %5.1f s  %.0f images\n",
                   (long)epoch, epochs, trained.loss / trained.seen,
                   100 * tested.correct / tested.seen, now_s() - start_s, trained.seen);
        check_if_supported(gkv_regroup(kv));
        epoch = catch_up(epoch);
    }

    score tested = pass(&test, false);
    double sent_and_received = (double)(gkv_bytes_sent(kv) + gkv_bytes_received(kv));
    check(gkv_allreduce(kv, "bytes", GKV_F64(&sent_and_received, 1), "reduce=mean"));
    if (gkv_rank(kv) == 0)
        printf("done: mode=%s accuracy=%.2f%% time=%.1fs moved=%.0fMB weights=%08lx\n",
               gkv_mode(kv), 100 * tested.correct / tested.seen, now_s() - start_s,
               sent_and_received / 1e6, crc32(0, (const Bytef *)&weights, sizeof weights));

    gkv *closing = kv;
    kv = NULL;
    check(gkv_close(closing));
}
