#ifndef TVM_VISION_COMMON
#define TVM_VISION_COMMON

/* A `device` is this, or the number of a CUDA device. */
#define TVM_VISION_CPU (-1)

typedef enum {
  TVM_VISION_OK,
  TVM_VISION_BAD_ARGUMENT, /* A size, number or pointer is wrong, or scratch memory is short. Nothing was run. */
  TVM_VISION_NO_CODE,      /* The folder has no library that this device can run. */
  TVM_VISION_FAILED        /* The driver or the system has refused something. */
} tvm_vision_code;

typedef struct {
  tvm_vision_code code;
  const char* message; /* Empty on success. It lasts until this thread's next call. */
} tvm_vision_status;

/* The rest of this part is for programs that choose entries by name while they run. */

typedef struct {
  const char* name;
  const char* dtype; /* Such as "float32". */
  int rank;          /* -1 for a scalar. */
} tvm_vision_parameter;

/* An array's `data` and `shape`, or a scalar's `number`. */
typedef struct {
  void* data;
  const int64_t* shape;
  double number;
} tvm_vision_value;

/* `parameters` and `values` list the arguments, then the results. `scratch_bytes` reads only the arguments.
 * Programs step through an array of these, so it never gains a field. */
typedef struct tvm_vision_entry {
  const char* name;
  const char* id; /* It changes with the entry's libraries. */
  int argument_count, result_count;
  const tvm_vision_parameter* parameters;
  tvm_vision_status (*scratch_bytes)(int device, const tvm_vision_value* values, size_t* bytes);
  tvm_vision_status (*run)(int device, const tvm_vision_value* values, void* scratch, size_t scratch_bytes,
                           void* stream);
} tvm_vision_entry;

/* The last has a null name. With several folders in a program, take this from each library with dlsym. */
const tvm_vision_entry* tvm_vision_entries(void);

#endif

/* Writes the sizes of the results' axes to `extents`, one result after another. It reads only the arguments.
 * Take it from the same library as `entry`. */
tvm_vision_status tvm_vision_entry_result_shapes(const tvm_vision_entry* entry, const tvm_vision_value* values,
                                                 int64_t* extents);
