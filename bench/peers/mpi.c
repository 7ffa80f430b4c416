// MPI equivalent of `ringleader bench --json`: `mpiexec -n N mpi OPS DTYPES SIZES SECONDS`.
//
// Lists are comma-separated, and sizes are in bytes. Keep the measurement method in sync with
// cli/src/timing.rs, and the input pattern with cli/src/workload.rs.

#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { PATTERN_PERIOD = 251, RANK_SHIFT = 31, CHUNK_ELEMENTS = 16 * PATTERN_PERIOD };
enum { TENSOR_BYTES = 4 << 10, MIN_CALL_COUNT = 3 };
enum { ROOT = 0, ALL_RANKS_SUM = -1, MAX_LIST_ITEMS = 256 };

typedef enum {
    ALL_REDUCE, ALL_REDUCE_MANY, ALL_REDUCE_ASYNC, REDUCE, BROADCAST, ALL_GATHER,
    GATHER, SCATTER, REDUCE_SCATTER, ALL_TO_ALL, SEND_RECEIVE, BARRIER, OPERATION_COUNT
} Operation;

// The number of blocks in a buffer: zero, one, or one per rank.
typedef enum { NONE, ONE, PER_RANK } BlockCount;

static const struct {
    const char *name;
    BlockCount input, output;
    bool has_root;
} LAYOUTS[OPERATION_COUNT] = {
    [ALL_REDUCE] = {"all_reduce", ONE, NONE, false},
    [ALL_REDUCE_MANY] = {"all_reduce_many", ONE, NONE, false},
    [ALL_REDUCE_ASYNC] = {"all_reduce_async", ONE, NONE, false},
    [REDUCE] = {"reduce", ONE, NONE, true},
    [BROADCAST] = {"broadcast", ONE, NONE, true},
    [ALL_GATHER] = {"all_gather", ONE, PER_RANK, false},
    [GATHER] = {"gather", ONE, PER_RANK, true},
    [SCATTER] = {"scatter", PER_RANK, ONE, true},
    [REDUCE_SCATTER] = {"reduce_scatter", PER_RANK, ONE, false},
    [ALL_TO_ALL] = {"all_to_all", PER_RANK, PER_RANK, false},
    [SEND_RECEIVE] = {"send_receive", ONE, ONE, false},
    [BARRIER] = {"barrier", NONE, NONE, false},
};

typedef struct {
    Operation operation;
    MPI_Datatype dtype;
    size_t element_bytes, count, input_bytes, output_bytes, round;
    char *input, *output, *pattern, *sums;
    uint64_t mismatch_count;
} Workload;

static int rank, world_size;

static size_t get_min(size_t a, size_t b) { return a < b ? a : b; }
static size_t get_max(size_t a, size_t b) { return a > b ? a : b; }
static int get_previous_rank(void) { return (rank + world_size - 1) % world_size; }
static size_t get_block_count(BlockCount blocks) {
    return blocks == PER_RANK ? (size_t)world_size : blocks == ONE;
}

static _Noreturn void abort_job(const char *message, const char *detail) {
    fprintf(stderr, "%s: %s\n", message, detail);
    MPI_Abort(MPI_COMM_WORLD, 2);
    exit(2);
}

static int64_t get_time_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static char *allocate_buffer(size_t bytes) {
    void *memory;
    if (posix_memalign(&memory, 64, get_max(bytes, 1)))
        abort_job("out of memory", "reduce the values in SIZES");
    return memset(memory, 0, bytes);
}

// Returns a table of the element-wise sum of the patterns of the first `rank_count` ranks.
static char *create_table(const Workload *workload, int rank_count) {
    char *table = allocate_buffer((PATTERN_PERIOD + CHUNK_ELEMENTS) * workload->element_bytes);
    for (int index = 0; index < PATTERN_PERIOD + CHUNK_ELEMENTS; index++) {
        int64_t sum = 0;
        for (int source_rank = 0; source_rank < rank_count; source_rank++)
            sum += (index + RANK_SHIFT * source_rank) % PATTERN_PERIOD;
        if (workload->dtype == MPI_FLOAT) ((float *)table)[index] = (float)sum;
        else ((int64_t *)table)[index] = sum;
    }
    return table;
}

static Workload create_workload(Operation operation, const char *dtype, size_t bytes) {
    bool is_f32 = !strcmp(dtype, "f32");
    if (!is_f32 && strcmp(dtype, "i64")) abort_job("expected f32 or i64", dtype);
    Workload workload = {.operation = operation, .dtype = is_f32 ? MPI_FLOAT : MPI_INT64_T};
    workload.element_bytes = is_f32 ? sizeof(float) : sizeof(int64_t);
    size_t input_blocks = get_block_count(LAYOUTS[operation].input);
    size_t output_blocks = get_block_count(LAYOUTS[operation].output);
    size_t stride_bytes = get_max(input_blocks, output_blocks) * workload.element_bytes;
    workload.count = stride_bytes ? (bytes + stride_bytes - 1) / stride_bytes : 0;
    workload.input_bytes = input_blocks * workload.count * workload.element_bytes;
    workload.input = allocate_buffer(workload.input_bytes);
    workload.output_bytes = output_blocks * workload.count * workload.element_bytes;
    workload.output = allocate_buffer(workload.output_bytes);
    workload.pattern = create_table(&workload, 1);
    workload.sums = create_table(&workload, world_size);
    return workload;
}

static void fill_input(Workload *workload) {
    const char *table =
        workload->pattern + (RANK_SHIFT * rank + workload->round) % PATTERN_PERIOD * workload->element_bytes;
    size_t chunk_size = CHUNK_ELEMENTS * workload->element_bytes;
    for (size_t offset = 0; offset < workload->input_bytes; offset += chunk_size)
        memcpy(workload->input + offset, table, get_min(chunk_size, workload->input_bytes - offset));
}

// Return codes are not checked, because MPI's default error handler aborts the job.
static void run_collective(Workload *workload) {
    char *input = workload->input, *output = workload->output;
    int count = (int)workload->count;
    MPI_Datatype type = workload->dtype;
    MPI_Comm comm = MPI_COMM_WORLD;
    MPI_Request request;
    switch (workload->operation) {
    case ALL_REDUCE: MPI_Allreduce(MPI_IN_PLACE, input, count, type, MPI_SUM, comm); break;
    case ALL_REDUCE_MANY:
        for (size_t offset = 0; offset < workload->input_bytes; offset += TENSOR_BYTES) {
            count = (int)(get_min(TENSOR_BYTES, workload->input_bytes - offset) / workload->element_bytes);
            MPI_Allreduce(MPI_IN_PLACE, input + offset, count, type, MPI_SUM, comm);
        }
        break;
    case ALL_REDUCE_ASYNC:
        MPI_Iallreduce(MPI_IN_PLACE, input, count, type, MPI_SUM, comm, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        break;
    case REDUCE:
        if (rank == ROOT) MPI_Reduce(MPI_IN_PLACE, input, count, type, MPI_SUM, ROOT, comm);
        else MPI_Reduce(input, NULL, count, type, MPI_SUM, ROOT, comm);
        break;
    case BROADCAST: MPI_Bcast(input, count, type, ROOT, comm); break;
    case ALL_GATHER: MPI_Allgather(input, count, type, output, count, type, comm); break;
    case GATHER: MPI_Gather(input, count, type, output, count, type, ROOT, comm); break;
    case SCATTER: MPI_Scatter(input, count, type, output, count, type, ROOT, comm); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(input, output, count, type, MPI_SUM, comm); break;
    case ALL_TO_ALL: MPI_Alltoall(input, count, type, output, count, type, comm); break;
    case SEND_RECEIVE:
        MPI_Sendrecv(input, count, type, (rank + 1) % world_size, 0, output, count, type,
                     get_previous_rank(), 0, comm, MPI_STATUS_IGNORE);
        break;
    default: MPI_Barrier(comm);
    }
}

// Counts the elements of result block `block` that differ from `source_rank`'s input at `source_offset`.
static uint64_t count_block_mismatches(const Workload *workload, size_t block, int source_rank,
                                       size_t source_offset) {
    size_t size = workload->element_bytes;
    const char *table = source_rank == ALL_RANKS_SUM ? workload->sums : workload->pattern;
    size_t shift = source_rank == ALL_RANKS_SUM ? 0 : RANK_SHIFT * source_rank;
    const char *expected = table + (source_offset + shift + workload->round) % PATTERN_PERIOD * size;
    const char *result =
        (workload->output_bytes ? workload->output : workload->input) + block * workload->count * size;
    uint64_t mismatch_count = 0;
    for (size_t remaining = workload->count, chunk_size; (chunk_size = get_min(remaining, CHUNK_ELEMENTS));
         remaining -= chunk_size, result += chunk_size * size) {
        if (!memcmp(result, expected, chunk_size * size)) continue;
        for (size_t offset = 0; offset < chunk_size * size; offset += size)
            mismatch_count += memcmp(result + offset, expected + offset, size) != 0;
    }
    return mismatch_count;
}

static uint64_t count_all_block_mismatches(const Workload *workload, size_t source_offset) {
    uint64_t mismatch_count = 0;
    for (int source_rank = 0; source_rank < world_size; source_rank++)
        mismatch_count += count_block_mismatches(workload, source_rank, source_rank, source_offset);
    return mismatch_count;
}

static uint64_t count_mismatches(const Workload *workload) {
    size_t block_offset = rank * workload->count;
    switch (workload->operation) {
    case REDUCE: return count_block_mismatches(workload, 0, rank == ROOT ? ALL_RANKS_SUM : rank, 0);
    case BROADCAST: return count_block_mismatches(workload, 0, ROOT, 0);
    case ALL_GATHER: return count_all_block_mismatches(workload, 0);
    case GATHER: return rank == ROOT ? count_all_block_mismatches(workload, 0) : 0;
    case SCATTER: return count_block_mismatches(workload, 0, ROOT, block_offset);
    case REDUCE_SCATTER: return count_block_mismatches(workload, 0, ALL_RANKS_SUM, block_offset);
    case ALL_TO_ALL: return count_all_block_mismatches(workload, block_offset);
    case SEND_RECEIVE: return count_block_mismatches(workload, 0, get_previous_rank(), 0);
    default: return count_block_mismatches(workload, 0, ALL_RANKS_SUM, 0);
    }
}

// The seconds in the timed calls and the total elapsed seconds, each maximized over all ranks.
typedef struct { double in_calls, total; } BatchTimes;

static BatchTimes run_batch(Workload *workload, size_t call_count) {
    MPI_Barrier(MPI_COMM_WORLD);
    int64_t batch_start = get_time_ns(), in_calls = 0;
    for (size_t call_index = 0; call_index < call_count; call_index++) {
        workload->round++;
        fill_input(workload);
        if (LAYOUTS[workload->operation].has_root) MPI_Barrier(MPI_COMM_WORLD);
        int64_t call_start = get_time_ns();
        run_collective(workload);
        in_calls += get_time_ns() - call_start;
    }
    double seconds[] = {in_calls / 1e9, (get_time_ns() - batch_start) / 1e9};
    MPI_Allreduce(MPI_IN_PLACE, seconds, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    workload->mismatch_count += count_mismatches(workload);
    return (BatchTimes){seconds[0], seconds[1]};
}

static double get_bus_bandwidth_factor(Operation operation) {
    double remote_fraction = (world_size - 1.0) / world_size;
    if (operation == ALL_REDUCE || operation == ALL_REDUCE_MANY || operation == ALL_REDUCE_ASYNC)
        return 2 * remote_fraction;
    return LAYOUTS[operation].input == PER_RANK || LAYOUTS[operation].output == PER_RANK
               ? remote_fraction
               : 1;
}

static void measure_operation(Operation operation, const char *dtype, size_t bytes, double target_seconds) {
    Workload workload = create_workload(operation, dtype, bytes);
    size_t call_count = 1;
    double warm_up_seconds;
    while ((warm_up_seconds = run_batch(&workload, call_count).total) < target_seconds / 8) call_count *= 2;
    call_count = get_max((size_t)(target_seconds / (warm_up_seconds / call_count)), MIN_CALL_COUNT);
    double seconds = run_batch(&workload, call_count).in_calls / call_count;
    MPI_Allreduce(MPI_IN_PLACE, &workload.mismatch_count, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);

    bytes = get_max(workload.input_bytes, workload.output_bytes);
    double algbw_gbps = bytes / seconds / 1e9;
    if (rank == 0)
        printf("{\"op\":\"%s\",\"dtype\":\"%s\",\"bytes\":%zu,\"world\":%d,\"time_us\":%.9g,"
               "\"algbw_gbps\":%.9g,\"busbw_gbps\":%.9g,\"wrong\":%llu,\"links\":[]}\n",
               LAYOUTS[operation].name, dtype, bytes, world_size, seconds * 1e6, algbw_gbps,
               algbw_gbps * get_bus_bandwidth_factor(operation), (unsigned long long)workload.mismatch_count);
    free(workload.input), free(workload.output), free(workload.pattern), free(workload.sums);
}

static Operation parse_operation(const char *name) {
    for (Operation operation = 0; operation < OPERATION_COUNT; operation++)
        if (!strcmp(name, LAYOUTS[operation].name)) return operation;
    abort_job("unknown operation in OPS", name);
}

typedef struct { char *items[MAX_LIST_ITEMS]; size_t length; } List;

static List split_list(char *text) {
    List list = {0};
    for (char *item = strtok(text, ","); item; item = strtok(NULL, ",")) {
        if (list.length == MAX_LIST_ITEMS) abort_job("the list exceeds 256 items at", item);
        list.items[list.length++] = item;
    }
    return list;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world_size);
    if (argc != 5) abort_job("usage", "mpi OPS DTYPES SIZES SECONDS");
    List ops = split_list(argv[1]), dtypes = split_list(argv[2]), sizes = split_list(argv[3]);
    for (size_t op_index = 0; op_index < ops.length; op_index++) {
        Operation operation = parse_operation(ops.items[op_index]);
        size_t case_count = operation == BARRIER ? 1 : dtypes.length * sizes.length;
        for (size_t case_index = 0; case_index < case_count; case_index++) {
            size_t bytes = strtoull(sizes.items[case_index % sizes.length], NULL, 10);
            measure_operation(operation, dtypes.items[case_index / sizes.length], bytes, atof(argv[4]));
        }
    }
    fflush(stdout);
    return MPI_Finalize();
}
